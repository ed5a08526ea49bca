"""Tells which stored call a fit call may be: by its data and its first weights. Other tests follow a match."""

from __future__ import annotations

import hashlib
import random
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from macml.callbacks import keras_compat
from macml.runner.data.source import fingerprint
from macml.runner.policy.plan import Plan
from macml.runner.records.migrations import ANY_DATA
from macml.runner.worker.state.training_state import Arrays

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MOST_BYTES_OF_A_BATCH = 256 << 10


@dataclass(frozen=True)
class Identity:
    """What a call starts from."""

    call: str
    """Its data, as far as that is known before it is read."""
    weights: str
    seeds: str
    placement: str

    def can_resume_from(self, recorded: Identity) -> bool:
        """Return whether a recorded call started from the same data and the same weights."""
        # Another device draws other first weights from the same seeds. Only then do the seeds stand for them.
        drawn_alike = self.placement != recorded.placement and self.seeds == recorded.seeds
        return recorded.call in (self.call, ANY_DATA) and (self.weights == recorded.weights or drawn_alike)


@dataclass(frozen=True)
class FitData:
    """What is known of a fit call's data before Keras reads it."""

    digest: str
    python_state: str
    is_stream: bool
    batch_size: int | None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> FitData:
        """Describe the data among the arguments of `fit`."""
        parts = [content(given[name]) for name in ("x", "y", "sample_weight", "validation_data")]
        return cls(digest(parts), python_state(), parts[0] is None, given["batch_size"])

    def fingerprint(self, first_batches: list[Any]) -> str:
        """Return what the data is logged by. A stream is known only by its first batches."""
        return digest([self.digest, batch_digest(first_batches) if self.is_stream else 0])


def identity(call: Any, first: Arrays, python_state: str, plan: Plan) -> Identity:
    """Build the identity of a call from what it is given, its first state and Python's random state."""
    state = [array for name, array in first.items() if not name.startswith(("metrics/", "random/"))]
    # A new model's biases are constants on any device, and those of a loaded or trained one tell it apart.
    seeds = digest([python_state, _bytes_of([array for array in state if array.ndim < 2])])
    device = "gpu" if plan.tensorflow_has_the_gpu else "cpu"
    return Identity(digest(call), _bytes_of(state), seeds, digest([device, sorted(plan.pinned_layers)]))


def python_state() -> str:
    """Return a digest of the state of Python's global random generator."""
    return digest(random.getstate())


def content(data: Any) -> str | None:
    """Return a digest of arrays, or of the tensors that a dataset starts from. A stream has None."""
    if isinstance(data, list) and data and np.isscalar(data[0]):
        data = np.asarray(data)
    arrays: list[Any] = []
    tf = sys.modules.get("tensorflow")  # Keras on PyTorch may be fed by it too.
    for part in keras_compat.nest.flatten(data):
        if tf is not None and isinstance(part, tf.data.Dataset):
            arrays += tensors_of(part)
        elif tf is not None and isinstance(part, (tf.RaggedTensor, tf.SparseTensor)):
            arrays += map(np.asarray, tf.nest.flatten(part, expand_composites=True))
        elif keras_compat.ON_TORCH and hasattr(part, "detach"):
            arrays.append(np.atleast_1d(keras_compat.to_numpy(part)))
        elif hasattr(part, "__array__") or np.isscalar(part):
            arrays.append(
                part if hasattr(part, "dtype") and hasattr(part, "read_direct") else np.atleast_1d(part)
            )
    return fingerprint(*arrays) if arrays else None


def batch_digest(batches: Any, so_far: int = 0) -> int:
    """Return a checksum of what a step is given, in which a large tensor counts at evenly spaced places."""
    for part in filter(_holds_values, keras_compat.list_tensors(batches)):
        values = keras_compat.to_numpy(part).ravel()
        values = values[:: values.nbytes // _MOST_BYTES_OF_A_BATCH | 1]
        is_text = values.dtype == object
        so_far = zlib.crc32(
            _ADDRESS.sub("", repr(values.tolist())).encode() if is_text else values.tobytes(), so_far
        )
    return so_far


def digest(parts: Any) -> str:
    """Return a short digest of how the values print, without memory addresses."""
    return hashlib.sha256(_ADDRESS.sub("", repr(parts)).encode()).hexdigest()[:16]


def _bytes_of(arrays: list[np.ndarray]) -> str:
    """Return a short digest of every byte of the arrays."""
    found = hashlib.sha256()
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()[:16]


def _holds_values(tensor: Any) -> bool:
    """Return whether a tensor holds numbers or text, and is not one of TensorFlow's handles."""
    return getattr(getattr(tensor, "dtype", None), "name", None) not in ("variant", "resource")


def tensors_of(dataset: Any) -> Iterator[np.ndarray]:
    """Yield the tensors from which a dataset and its sources were made."""
    for tensor in getattr(dataset, "_tensors", ()):
        if _holds_values(tensor):
            yield np.atleast_1d(tensor.numpy())
    for source in dataset._inputs():
        yield from tensors_of(source)
