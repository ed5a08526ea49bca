"""What a fit call is. A checkpoint is loaded only into a call with the same identity."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import all_layers
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.data.source import fingerprint

_SHAPING = ("epochs", "initial_epoch", "batch_size", "steps_per_epoch", "shuffle", "class_weight")
# These differ between processes or plans, and leave the maths alone.
_INCIDENTAL = ("name", "jit_compile", "use_cudnn", "is_legacy_optimizer", "shared_object_id", "build_config")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def identity_of(model: Any, source: Any, train: Batches, given: Mapping[str, Any]) -> str:
    """The first weights are left out, since the GPU draws other random numbers than the CPU."""
    layers = [layer for layer in all_layers(model) if not hasattr(layer, "layers")]
    parts = [
        type(model).__name__,
        [(type(layer).__name__, _settings(layer)) for layer in layers],
        (type(model.optimizer).__name__, _settings(model.optimizer)),
        tf.nest.map_structure(lambda loss: getattr(loss, "__name__", None) or _settings(loss), model.loss),
        [given[name] for name in _SHAPING],
        _data(source, train),
    ]
    return hashlib.sha256(_ADDRESS.sub("", repr(parts)).encode()).hexdigest()[:16]


def _settings(thing: Any) -> Any:
    try:
        return _plain(thing.get_config())
    except Exception:  # Users' classes often have no config, and its absence is no error.
        return thing if isinstance(thing, str) else None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return [(key, _plain(item)) for key, item in value.items() if key not in _INCIDENTAL]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | np.generic | None) else type(value).__name__


def _data(source: Any, train: Batches) -> str:
    """Arrays by their content, a dataset by the tensors that it starts from, all else by its first batch."""
    if isinstance(train, ArrayBatches):
        arrays = tf.nest.flatten(train.columns)
    else:
        arrays = list(_tensors_of(source)) if isinstance(source, tf.data.Dataset) else []
        arrays = arrays or [a for a in tf.nest.flatten(train.sample(1)) if isinstance(a, np.ndarray)]
    return f"{train.steps} {fingerprint(*arrays)}"


def _tensors_of(dataset: tf.data.Dataset) -> Iterator[np.ndarray]:
    for tensor in getattr(dataset, "_tensors", ()):
        if tensor.dtype != tf.variant:
            yield np.atleast_1d(tensor.numpy())
    for source in dataset._inputs():
        yield from _tensors_of(source)
