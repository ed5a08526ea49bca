"""Between TensorFlow's tensors and variables, and the plain arrays that trials start from and end in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from macml.callbacks.comparing.step_graph import CPU
from macml.callbacks.engine import State, Value


def variable_type(tensor: tf.Tensor) -> Any:
    """Return the dtype of the variable that a tensor is the handle of, or None for any other tensor.

    A lookup table's handle, for one, is only read.
    """
    if tensor.dtype != tf.resource:
        return None
    kinds: Any = getattr(get_eager_safe_handle_data(tensor), "shape_and_type", ())
    return tf.as_dtype(kinds[0].dtype) if len(kinds) == 1 and kinds[0].dtype else None


def value_of(handle: tf.Tensor, variable: Any = None) -> Value:
    """Return a copy of the variable behind a handle, with its name and whether it is trained if `variable` is given."""
    array = _read(handle, variable_type(handle))
    return (
        Value(array)
        if variable is None
        else Value(array, variable.name.partition(":")[0], variable.trainable)
    )


def state_of(inputs: Sequence[tf.Tensor], variables: Mapping[int, Any], arguments: int) -> dict[int, Value]:
    """Return copies of the variables among the inputs, by id.

    With no weights for a check to nudge, copy the floats among the first `arguments` too.
    """
    state = {id(one): value_of(one, variables.get(id(one))) for one in inputs if variable_type(one)}
    if not any(value.array.ndim for value in state.values()):
        floats = (one for one in inputs[:arguments] if one.dtype.is_floating or one.dtype.is_complex)
        state |= {id(one): Value(np.asarray(one)) for one in floats}
    return state


def copy_of(tensor: tf.Tensor, value: Value, device: str) -> tf.Tensor:
    """Return what stands for an input in a trial, holding `value` on this device: a new tensor, or the handle
    of a new variable.
    """
    with tf.device(CPU if device == "cpu" else tensor.device):
        copy = tf.constant(value.array)
        if tensor.dtype != tf.resource:
            return copy
        handle = tf.raw_ops.VarHandleOp(
            dtype=copy.dtype, shape=copy.shape, shared_name=context.anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=copy)
    return handle


def values_after(handles: Mapping[int, tf.Tensor], state: State) -> dict[int, np.ndarray]:
    """Read the variables behind these handles as arrays, for the keys that `state` has."""
    return {
        key: _read(handle, tf.as_dtype(state[key].array.dtype))
        for key, handle in handles.items()
        if key in state
    }


def as_arrays(tensors: Iterable[Any]) -> list[np.ndarray]:
    """Convert tensors to NumPy arrays, leaving out the handles and containers among them."""
    is_opaque = [tf.is_tensor(one) and one.dtype in (tf.resource, tf.variant) for one in tensors]
    return [_array(one) for one, opaque in zip(tensors, is_opaque, strict=True) if not opaque]


def _read(handle: tf.Tensor, dtype: tf.DType) -> np.ndarray:
    """Read the variable behind a handle as an array."""
    with tf.device(handle.device):
        return _array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def _array(tensor: Any) -> np.ndarray:
    """Convert a tensor or any other value to a NumPy array, keeping a tensor's dtype."""
    return (
        np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
        if tf.is_tensor(tensor)
        else np.asarray(tensor)
    )
