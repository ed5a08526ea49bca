"""What every data source is asked, and what it answers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from macml.runner.codec.description import Description, Encoding
from macml.runner.data.batching.batches import Batches
from macml.runner.data.sampling import evenly_spaced

if TYPE_CHECKING:
    from macml.runner.data.baselines import Baselines


@dataclass(frozen=True)
class Request:
    """What the run asks of a data source, apart from the source's own keys."""

    batch_size: int
    seed: int
    encoding: Encoding | None = None
    """The encoding of an earlier run, to be used in place of one fitted to this data."""


@dataclass
class Data:
    """What a data source returns: the batches of each part, and what is known about them."""

    name: str
    train: Batches
    validation: Batches | None
    test: Batches | None
    fingerprint: str
    description: Description
    """`kind`, `task`, `classes` or `targets`, and the `encoding` that turns raw files into model inputs."""
    num_outputs: Any
    """A number, or a dict or list of them where there are several outputs."""
    train_targets: np.ndarray | None = None
    """Enough training targets to balance the classes or to scale a regression, where they are known."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Arguments for a model's function that asks for them: `statistics` and `vocabulary_size`."""
    baselines: Baselines | None = None
    ids: Any = None
    """What the user knows each example by, indexed by its number. Without these, the number will do."""
    lines: np.ndarray | None = None
    """Each example's line in its file, indexed by its number, for a table that has no ids of its own."""
    texts: list[str] | None = None
    """Each example's text as the user wrote it, indexed by its number."""


def fingerprint(*arrays: Any) -> str:
    """Return a short hash of the arrays' content.

    A large array is sampled at 1,024 evenly spaced rows, to keep restarts quick.
    """
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype}".encode())
        size = int(np.prod(array.shape)) * array.dtype.itemsize
        if size <= 32 << 20 and isinstance(array, np.ndarray):
            pieces: Any = [array]
        else:
            pieces = (array[rows] for rows in np.array_split(evenly_spaced(len(array), 1024), 64))
        for piece in pieces:
            digest.update(repr(piece.tolist()).encode() if piece.dtype == object else piece.tobytes())
    return digest.hexdigest()[:16]


def statistics(array: Any, rows: np.ndarray, scale: float = 1.0) -> dict[str, list[float]]:
    """Return the mean and variance along the last axis, from up to 4 million values of the given rows."""
    most = max(16, 4_000_000 // max(1, int(np.prod(array.shape[1:]))))
    chosen = np.sort(rows)[evenly_spaced(len(rows), most)]
    width = array.shape[-1] if len(array.shape) > 1 else 1
    pieces = [array[part].reshape(-1, width) for part in np.array_split(chosen, min(16, len(chosen)))]
    count = sum(map(len, pieces))
    mean = sum(piece.sum(axis=0, dtype=np.float64) for piece in pieces) / count
    variance = sum(np.square(piece - mean).sum(axis=0) for piece in pieces) / count
    return {
        "mean": np.multiply(mean, scale).tolist(),
        "variance": np.where(variance > 0, variance * scale**2, 1).tolist(),
    }
