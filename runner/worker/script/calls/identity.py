"""What a fit call is. After a restart, a call takes up only the record of one with the same identity."""

from __future__ import annotations

import contextlib
import hashlib
import random
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import all_layers
from macml.runner.data.source import fingerprint
from macml.runner.policy.plan import Plan
from macml.runner.worker.state.training_state import Arrays

SHAPING = ("epochs", "initial_epoch", "batch_size", "steps_per_epoch", "shuffle", "class_weight")
_VALIDATING = ("validation_split", "validation_steps", "validation_batch_size", "validation_freq")
# These differ between processes or plans, and leave the maths alone.
_INCIDENTAL = ("name", "jit_compile", "use_cudnn", "is_legacy_optimizer", "shared_object_id", "build_config")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_A_TIME = re.compile("time|start|began|^t0$|^_")


@dataclass(frozen=True)
class Identity:
    call: str
    """The model, the data, the arguments and the callbacks."""
    weights: str
    seeds: str
    placement: str

    def takes_up(self, recorded: Identity) -> bool:
        """Another device draws other first weights from the same seeds. Only then do the seeds stand for them."""
        drawn_alike = self.placement != recorded.placement and self.seeds == recorded.seeds
        return self.call == recorded.call and (self.weights == recorded.weights or drawn_alike)


def identity(call: Any, first: Arrays, python_state: str, plan: Plan) -> Identity:
    state = [array for name, array in first.items() if not name.startswith("metrics/")]
    # A new model's biases are constants on any device, and those of a loaded or trained one tell it apart.
    seeds = digest([python_state, _bytes_of([array for array in state if array.ndim < 2])])
    device = "gpu" if plan.tensorflow_has_the_gpu else "cpu"
    return Identity(digest(call), _bytes_of(state), seeds, digest([device, sorted(plan.pinned_layers)]))


def fit_call(model: Any, given: Mapping[str, Any]) -> list[Any]:
    """All that is known of it before Keras reads any data, or draws any number."""
    callbacks = tf.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
    return [
        *structure(model),
        [given[name] for name in (*SHAPING, *_VALIDATING)],
        [content(given[name]) for name in ("x", "y", "sample_weight", "validation_data")],
        [(type(one).__name__, _numbers(one)) for one in (model, *tf.nest.flatten(model.loss), *callbacks)],
        _bytes_of([np.asarray(np.random.get_state(legacy=False)["state"].get("key", 0))]),
    ]


def python_state() -> str:
    return digest(random.getstate())


def structure(model: Any) -> list[Any]:
    layers = [layer for layer in all_layers(model) if not hasattr(layer, "layers")]
    return [
        type(model).__name__,
        [(type(layer).__name__, _settings(layer)) for layer in layers],
        (type(model.optimizer).__name__, _settings(model.optimizer)),
        tf.nest.map_structure(lambda loss: getattr(loss, "__name__", None) or _settings(loss), model.loss),
    ]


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


def digest(parts: Any) -> str:
    return hashlib.sha256(_ADDRESS.sub("", repr(parts)).encode()).hexdigest()[:16]


def _bytes_of(arrays: list[np.ndarray]) -> str:
    found = hashlib.sha256()
    for array in arrays:
        found.update(array.tobytes())
    return found.hexdigest()[:16]


def _numbers(thing: Any, depth: int = 2) -> list[Any]:
    """The numbers that an object holds or that a function sees, such as the one that a grid varies."""
    if (code := getattr(thing, "__code__", None)) is not None:
        seen = {name: thing.__globals__.get(name) for name in code.co_names}
        seen |= {f"default {index}": value for index, value in enumerate(thing.__defaults__ or ())}
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                seen[name] = cell.cell_contents
    else:
        seen = getattr(thing, "__dict__", {})
    return [
        (name, value if isinstance(value, (int, float)) else _numbers(value, depth - 1))
        for name, value in seen.items()
        if not (_A_TIME.search(name) or name.endswith(("_function", "_step")) or isinstance(value, bool))
        and (isinstance(value, (int, float)) or (depth and isinstance(value, types.FunctionType)))
    ]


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


def tensors_of(dataset: tf.data.Dataset) -> Iterator[np.ndarray]:
    for tensor in getattr(dataset, "_tensors", ()):
        if tensor.dtype != tf.variant:
            yield np.atleast_1d(tensor.numpy())
    for source in dataset._inputs():
        yield from tensors_of(source)
