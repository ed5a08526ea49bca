"""The same maths, by ops that need not cross between Metal and the CPU in mid-step.

Metal lacks kernels for some of the ops that Keras 3 uses. Each of those brings its input to the host, which must first
wait for all that the GPU has been given. `benchmarks/crossings.py` lists what still crosses.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import wrap
from macml.runner.worker.remedies.rewrites import may_rewrite

Stock = Callable[..., Any]
_TWO_OPERANDS = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


def install() -> None:
    """Keep counters, seeds and schedules on the host, and offer rewrites for the ops that Metal lacks."""
    if not KERAS_3:
        return
    from keras.src import backend, ops

    # Counters and seeds are int64, which Metal can hold but not add, and a schedule needs `Cos` and branches.
    wrap(keras.optimizers.Optimizer, "__init__", _on_the_host)
    wrap(keras.optimizers.Optimizer, "_get_current_learning_rate", _on_the_host)
    wrap(
        backend.Variable, "assign_add", _count_on_the_host
    )  # In Keras 3.5, `keras.Variable` is only a subclass.
    wrap(keras.random.SeedGenerator, "__init__", _on_the_host)
    wrap(keras.random.SeedGenerator, "next", _on_the_host)
    wrap(sys.modules[backend.random.dropout.__module__], "_cast_seed", _on_the_host)
    wrap(ops, "argmax", _argmax)
    wrap(ops, "sum", _sum)
    wrap(tf, "einsum", _einsum)
    wrap(ops, "conv", _dilated_conv)


def _on_the_host(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Call Keras's function with its ops and variables placed on the CPU."""
    with tf.device("/CPU:0"):
        return stock(*args, **kwargs)


def _count_on_the_host(stock: Stock, variable: Any, value: Any) -> Any:
    """Add to a variable, on the CPU if that is a counter."""
    is_a_count = variable.dtype == "int64" and isinstance(value, int)
    return _on_the_host(stock, variable, value) if is_a_count else stock(variable, value)


def _is_float32_in_a_graph(x: Any) -> bool:
    """Return whether this is a symbolic float32 tensor of known rank. Eagerly, every op waits for the host anyway."""
    return tf.is_symbolic_tensor(x) and x.dtype == tf.float32 and x.shape.rank is not None


def _argmax(stock: Stock, x: Any, axis: int | None = None, **options: Any) -> Any:
    """Find the largest element, as accuracies do, without the `Bitcast` by which Keras ranks -0.0 below 0.0."""
    if options or axis is None or not (_is_float32_in_a_graph(x) and may_rewrite("argmax")):
        return stock(x, axis, **options)
    ranked = tf.where(tf.math.reciprocal(x) == -math.inf, -np.finfo("float32").tiny, x)
    return tf.argmax(ranked, axis, output_type=tf.int32)


def _sum(stock: Stock, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Add up a list of scalars, such as the loss and its penalties, without the `Pack` that Keras uses."""
    is_a_list = isinstance(x, list) and len(x) > 0 and not args and not kwargs
    are_scalars = is_a_list and all(_is_float32_in_a_graph(term) and term.shape.rank == 0 for term in x)
    return tf.add_n(x) if are_scalars and may_rewrite("sum") else stock(x, *args, **kwargs)


def _einsum(stock: Stock, equation: str, *operands: Any, **options: Any) -> Any:
    """Compute an einsum that is a batch of matrix products, as attention's two are, with `matmul`."""
    found = _TWO_OPERANDS.fullmatch(equation)
    if found is None or len(operands) != 2 or not all(map(_is_float32_in_a_graph, operands)):
        return stock(equation, *operands, **options)
    left_axes, right_axes, out = found.groups()
    batch = [axis for axis in out if axis in left_axes and axis in right_axes]
    rows = set(left_axes) - set(right_axes)
    columns = set(right_axes) - set(left_axes)
    summed = set(left_axes) & set(right_axes) - set(out)
    repeats_no_axis = all(len(set(axes)) == len(axes) for axes in (left_axes, right_axes, out))
    is_a_product = {*out} == {*batch, *rows, *columns} and len(rows) == len(columns) == len(summed) == 1
    if not (repeats_no_axis and is_a_product and may_rewrite("einsum")):
        return stock(equation, *operands, **options)
    left = tf.transpose(operands[0], [left_axes.index(axis) for axis in (*batch, *rows, *summed)])
    right = tf.transpose(operands[1], [right_axes.index(axis) for axis in (*batch, *summed, *columns)])
    order = [*batch, *rows, *columns]
    return tf.transpose(tf.matmul(left, right), [order.index(axis) for axis in out])


def _dilated_conv(stock: Stock, inputs: Any, kernel: Any, *args: Any, **options: Any) -> Any:
    """Compute a dilated 1-D convolution without `SpaceToBatchND`, by laying the inputs that it meets side by side."""
    gap, *other_gaps = np.ravel(options.get("dilation_rate", 1)).tolist()
    is_plain = (options.get("padding"), options.get("data_format")) == ("valid", "channels_last")
    is_a_series = _is_float32_in_a_graph(inputs) and inputs.shape.rank == 3
    if args or other_gaps or gap == 1 or not (is_plain and is_a_series):
        return stock(inputs, kernel, *args, **options)
    size, channels, _ = kernel.shape
    if (
        channels != inputs.shape[-1]
        or np.max(options.get("strides", 1)) != 1
        or not may_rewrite("dilated Conv1D")
    ):
        return stock(inputs, kernel, **options)
    taps = [inputs[:, tap * gap : (tap + 1 - size) * gap or None] for tap in range(size)]
    return tf.nn.conv1d(tf.concat(taps, -1), tf.reshape(kernel, [1, -1, kernel.shape[-1]]), 1, "VALID")
