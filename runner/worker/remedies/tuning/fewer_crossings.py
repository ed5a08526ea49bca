"""The same maths, by ops that need not cross between Metal and the CPU in mid-step.

Metal lacks kernels for some of the ops that Keras 3 uses. Each of those brings its input to the host, which must first
wait for all that the GPU has been given. `benchmarks/crossings.py` lists what still crosses.
"""

from __future__ import annotations

import functools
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
from macml.runner.worker.remedies.against_stock import agrees, example, same_op, with_gradients

Stock = Callable[..., Any]
_TWO_OPERANDS = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


def install() -> None:
    if not KERAS_3:
        return
    from keras.src import backend, ops

    # Counters and seeds are int64, which Metal can hold but not add, and a schedule needs `Cos` and branches.
    wrap(keras.optimizers.Optimizer, "__init__", _on_the_host)
    wrap(keras.optimizers.Optimizer, "_get_current_learning_rate", _on_the_host)
    wrap(backend.Variable, "assign_add", _counting)  # In Keras 3.5, `keras.Variable` is only a subclass.
    wrap(keras.random.SeedGenerator, "__init__", _on_the_host)
    wrap(keras.random.SeedGenerator, "next", _on_the_host)
    wrap(sys.modules[backend.random.dropout.__module__], "_cast_seed", _on_the_host)
    wrap(ops, "argmax", _argmax)
    wrap(ops, "sum", _sum)
    wrap(tf, "einsum", _einsum)
    wrap(ops, "conv", _dilated)


def _on_the_host(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with tf.device("/CPU:0"):
        return stock(*args, **kwargs)


def _counting(stock: Stock, variable: Any, value: Any) -> Any:
    is_a_count = variable.dtype == "int64" and isinstance(value, int)
    return _on_the_host(stock, variable, value) if is_a_count else stock(variable, value)


def _is_float32(x: Any) -> bool:
    """In a graph. Eagerly, every op waits for the host anyway."""
    return tf.is_symbolic_tensor(x) and x.dtype == tf.float32 and x.shape.rank is not None


def _argmax(stock: Stock, x: Any, axis: int | None = None, **options: Any) -> Any:
    """For accuracies. Keras ranks -0.0 below 0.0, and finds it with `Bitcast`."""

    def ours(x: tf.Tensor) -> tf.Tensor:
        ranked = tf.where(tf.math.reciprocal(x) == -math.inf, -np.finfo("float32").tiny, x)
        return tf.argmax(ranked, axis, output_type=tf.int32)

    fits = not options and axis is not None and _is_float32(x)
    is_same = fits and same_op("argmax", ours, lambda x: stock(x, axis), axis, x.shape)
    return ours(x) if is_same else stock(x, axis, **options)


def _sum(stock: Stock, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For the loss and its penalties, which Keras stacks with `Pack`."""
    is_list = isinstance(x, list) and x and all(_is_float32(term) and term.shape.rank == 0 for term in x)
    fits = is_list and not args and not kwargs
    is_same = fits and same_op("sum", lambda *t: tf.add_n(t), lambda *t: stock(list(t)), None, (), ())
    return tf.add_n(x) if is_same else stock(x, *args, **kwargs)


def _einsum(stock: Stock, equation: str, *operands: Any, **options: Any) -> Any:
    """For attention, whose two products are batches of matrices."""
    found = _TWO_OPERANDS.fullmatch(equation)
    if found is None or len(operands) != 2 or not all(map(_is_float32, operands)):
        return stock(equation, *operands, **options)
    a, b, out = found.groups()
    batch = [axis for axis in out if axis in a and axis in b]
    rows, columns, summed = set(a) - set(b), set(b) - set(a), set(a) & set(b) - set(out)
    is_plain = all(len(set(axes)) == len(axes) for axes in (a, b, out)) and {*out} == {
        *batch,
        *rows,
        *columns,
    }
    if not (is_plain and len(rows) == len(columns) == len(summed) == 1):
        return stock(equation, *operands, **options)

    def ours(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        left = tf.transpose(left, [a.index(axis) for axis in (*batch, *rows, *summed)])
        right = tf.transpose(right, [b.index(axis) for axis in (*batch, *summed, *columns)])
        order = [*batch, *rows, *columns]
        return tf.transpose(tf.matmul(left, right), [order.index(axis) for axis in out])

    shapes = ([2 + sorted({*a, *b}).index(axis) for axis in axes] for axes in (a, b))
    is_same = same_op("einsum", ours, functools.partial(stock, equation), equation, *shapes)
    return ours(*operands) if is_same else stock(equation, *operands, **options)


def _dilated(stock: Stock, inputs: Any, kernel: Any, *args: Any, **options: Any) -> Any:
    """TensorFlow dilates with `SpaceToBatchND`. The inputs that a 1-D kernel meets can lie side by side instead."""
    gap, *others = np.ravel(options.get("dilation_rate", 1)).tolist()
    is_plain = (options.get("padding"), options.get("data_format")) == ("valid", "channels_last")
    if args or others or gap == 1 or not (is_plain and _is_float32(inputs) and inputs.shape.rank == 3):
        return stock(inputs, kernel, *args, **options)
    size, channels, _ = kernel.shape
    if channels != inputs.shape[-1] or np.max(options.get("strides", 1)) != 1:
        return stock(inputs, kernel, **options)

    def ours(inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
        taps = [inputs[:, tap * gap : (tap + 1 - size) * gap or None] for tap in range(size)]
        return tf.nn.conv1d(tf.concat(taps, -1), tf.reshape(kernel, [1, -1, kernel.shape[-1]]), 1, "VALID")

    def results(rewritten: bool) -> list[Any]:
        series, weights = example(2, gap * size, 3, exact=True), example(size, 3, 2, exact=True) / (10 * size)
        return with_gradients(ours if rewritten else functools.partial(stock, **options), series, weights)

    return (
        ours(inputs, kernel)
        if agrees("dilated Conv1D", (gap, size), results)
        else stock(inputs, kernel, **options)
    )
