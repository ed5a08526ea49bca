"""Each of our rewrites is compared with stock Keras on the CPU before it is used, and left out if it differs.

Checks compare the GPU with the CPU on the rewritten graph, so this is what ties them to Keras's own maths.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from macml.runner.records.notices import tell

_TOLERANCE = 1e-3
_verdicts: dict[Hashable, bool] = {}


def agrees(what: str, case: Hashable, results: Callable[[bool], Sequence[Any]]) -> bool:
    """`results(rewritten)` computes a small example of the `case`, with or without the rewrite."""

    def compare() -> bool:
        with tf.device("/CPU:0"):
            pairs = [
                (np.asarray(a), np.asarray(b)) for a, b in zip(results(True), results(False), strict=True)
            ]
        return all(
            a.shape == b.shape and np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b) + 1e-7
            for a, b in pairs
        )

    if (what, case) not in _verdicts:
        # Another thread is outside the trace, the tapes and Keras's scopes that this one may be in.
        with ThreadPoolExecutor(1) as pool:
            attempt = pool.submit(compare)
        _verdicts[what, case] = attempt.exception() is None and attempt.result()
        if attempt.exception() is None and not attempt.result():
            tell(f"Our faster {what} gives other numbers than Keras's own here, so Keras's is used.")
    return _verdicts[what, case]


def example(*shape: int | None, exact: bool = False) -> tf.Tensor:
    """Random numbers in a small shape, unless it must be `exact`. Sizes that were equal stay so."""
    sizes = [2 if size is None else size if exact or size <= 8 else 3 + size % 5 for size in shape]
    return tf.constant(np.random.default_rng(sizes).normal(1, 2, sizes), tf.float32)


def with_gradients(function: Callable[..., Any], *inputs: tf.Tensor) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.nest.flatten(function(*inputs))
        total = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(one, tf.float32))) for one in outputs])
    return [*outputs, *(one for one in tape.gradient(total, inputs) if one is not None)]


def same_op(
    what: str, ours: Callable[..., Any], stock: Callable[..., Any], case: Hashable, *shapes: Any
) -> bool:
    def results(rewritten: bool) -> list[Any]:
        return with_gradients(ours if rewritten else stock, *(example(*shape) for shape in shapes))

    return agrees(what, (case, *map(tuple, shapes)), results)
