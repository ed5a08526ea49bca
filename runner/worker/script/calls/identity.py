"""A hint at which record a call may take up after a restart: its data and its first weights. `proof.py` decides."""

from __future__ import annotations

import hashlib
import random
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from macml.runner.data.source import fingerprint
from macml.runner.policy.plan import Plan
from macml.runner.worker.state.training_state import Arrays

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
ANY_DATA = ""
_MOST_BYTES_OF_A_BATCH = 256 << 10


@dataclass(frozen=True)
class Identity:
    call: str
    """Its data, as far as that is known before it is read."""
    weights: str
    seeds: str
    placement: str

    def takes_up(self, recorded: Identity) -> bool:
        """Another device draws other first weights from the same seeds. Only then do the seeds stand for them."""
        drawn_alike = self.placement != recorded.placement and self.seeds == recorded.seeds
        return recorded.call in (self.call, ANY_DATA) and (self.weights == recorded.weights or drawn_alike)


def identity(call: Any, first: Arrays, python_state: str, plan: Plan) -> Identity:
    state = [array for name, array in first.items() if not name.startswith("metrics/")]
    # A new model's biases are constants on any device, and those of a loaded or trained one tell it apart.
    seeds = digest([python_state, _bytes_of([array for array in state if array.ndim < 2])])
    device = "gpu" if plan.tensorflow_has_the_gpu else "cpu"
    return Identity(digest(call), _bytes_of(state), seeds, digest([device, sorted(plan.pinned_layers)]))


def python_state() -> str:
    return digest(random.getstate())


def content(data: Any) -> str | None:
    """Arrays by what they hold, and a dataset by the tensors that it starts from. None for a stream."""
    if isinstance(data, list) and data and np.isscalar(data[0]):
        data = np.asarray(data)
    arrays: list[Any] = []
    for part in tf.nest.flatten(data, expand_composites=False):
        if isinstance(part, tf.data.Dataset):
            arrays += tensors_of(part)
        elif isinstance(part, (tf.RaggedTensor, tf.SparseTensor)):
            arrays += map(np.asarray, tf.nest.flatten(part, expand_composites=True))
        elif hasattr(part, "__array__") or np.isscalar(part):
            arrays.append(
                part if hasattr(part, "dtype") and hasattr(part, "read_direct") else np.atleast_1d(part)
            )
    return fingerprint(*arrays) if arrays else None


def batch_digest(batches: Any, so_far: int = 0) -> int:
    """Of what a step is given. A large tensor counts at evenly spaced places."""
    for part in tf.nest.flatten(batches, expand_composites=True):
        if part is not None and getattr(part, "dtype", None) not in (tf.variant, tf.resource):
            values = np.asarray(part).ravel()
            values = values[:: values.nbytes // _MOST_BYTES_OF_A_BATCH | 1]
            is_text = values.dtype == object
            so_far = zlib.crc32(
                _ADDRESS.sub("", repr(values.tolist())).encode() if is_text else values.tobytes(), so_far
            )
    return so_far


def digest(parts: Any) -> str:
    return hashlib.sha256(_ADDRESS.sub("", repr(parts)).encode()).hexdigest()[:16]


def _bytes_of(arrays: list[np.ndarray]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()[:16]


def tensors_of(dataset: tf.data.Dataset) -> Iterator[np.ndarray]:
    for tensor in getattr(dataset, "_tensors", ()):
        if tensor.dtype != tf.variant:
            yield np.atleast_1d(tensor.numpy())
    for source in dataset._inputs():
        yield from tensors_of(source)
