"""Between TensorFlow's tensors and variables, and the plain arrays that trials start from and end in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from macml.callbacks.comparing.step_graph import CPU
from macml.callbacks.comparing.variable_transfers import create_variables, read_variables
from macml.callbacks.engine import State, Value


def variable_type(tensor: tf.Tensor) -> Any:
    """Return the dtype of the variable that a tensor is the handle of, or None for any other tensor.

    A lookup table's handle, for one, is only read.
    """
    if tensor.dtype != tf.resource:
        return None
    kinds: Any = getattr(get_eager_safe_handle_data(tensor), "shape_and_type", ())
    return tf.as_dtype(kinds[0].dtype) if len(kinds) == 1 and kinds[0].dtype else None


def values_of(handles: Sequence[tf.Tensor], variables: Mapping[int, Any]) -> dict[int, Value]:
    """Return copies of the variables behind these handles, by id. Those in `variables` get their name and kind."""
    known = [variables.get(id(handle)) for handle in handles]
    arrays = map(_array, read_variables(handles, list(map(variable_type, handles))))
    return {
        id(handle): Value(array) if one is None else Value(array, one.name.partition(":")[0], one.trainable)
        for handle, one, array in zip(handles, known, arrays, strict=True)
    }


def state_of(inputs: Sequence[tf.Tensor], variables: Mapping[int, Any], arguments: int) -> dict[int, Value]:
    """Return copies of the variables among the inputs, by id.

    With no weights for a check to nudge, copy the floats among the first `arguments` too.
    """
    state = values_of([one for one in inputs if variable_type(one)], variables)
    if not any(value.array.ndim for value in state.values()):
        floats = (one for one in inputs[:arguments] if one.dtype.is_floating or one.dtype.is_complex)
        state |= {id(one): Value(np.asarray(one)) for one in floats}
    return state


def copies_of(tensors: Iterable[tf.Tensor], state: State, device: str) -> dict[int, tf.Tensor]:
    """Return, by id, what stands for each input in a trial: a new tensor or variable with its value in `state`."""
    copies = {}
    handles = {}
    for tensor in tensors:
        place = CPU if device == "cpu" else tensor.device
        if tensor.dtype == tf.resource:
            handles[id(tensor)] = place
        else:
            with tf.device(place):
                copies[id(tensor)] = tf.constant(state[id(tensor)].array)
    created = create_variables([state[key].array for key in handles], list(handles.values()))
    return copies | dict(zip(handles, created, strict=True))


def values_after(handles: Mapping[int, tf.Tensor], state: State) -> dict[int, np.ndarray]:
    """Read the variables behind these handles as arrays, for the keys that `state` has."""
    keys = [key for key in handles if key in state]
    dtypes = [tf.as_dtype(state[key].array.dtype) for key in keys]
    values = read_variables([handles[key] for key in keys], dtypes)
    return dict(zip(keys, map(_array, values), strict=True))


def as_arrays(tensors: Iterable[Any]) -> list[np.ndarray]:
    """Convert tensors to NumPy arrays, leaving out the handles and containers among them."""
    is_opaque = [tf.is_tensor(one) and one.dtype in (tf.resource, tf.variant) for one in tensors]
    return [_array(one) for one, opaque in zip(tensors, is_opaque, strict=True) if not opaque]


def _array(tensor: Any) -> np.ndarray:
    """Convert a tensor or any other value to a NumPy array, keeping a tensor's dtype."""
    return (
        np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
        if tf.is_tensor(tensor)
        else np.asarray(tensor)
    )
