"""Finds the random ops of a step that draw the same numbers at every call, as Metal's have been seen to."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.step_graph import StepGraph

# Fixed seeds spare the global state.
_SEEDS = {"seed": 7919, "seed2": 104729, "dtype": tf.float32}
_DRAWS: dict[str, Callable[[int], tf.Tensor]] = {
    "StatelessRandomUniformV2": lambda turn: tf.random.stateless_uniform([64], seed=[7, turn]),
    "StatelessRandomNormalV2": lambda turn: tf.random.stateless_normal([64], seed=[7, turn]),
    "RandomUniform": lambda _: tf.raw_ops.RandomUniform(shape=[64], **_SEEDS),
    "RandomStandardNormal": lambda _: tf.raw_ops.RandomStandardNormal(shape=[64], **_SEEDS),
}


def stuck_nodes(graph: StepGraph) -> list[str]:
    stuck = {op for op, draw in _DRAWS.items() if op in graph.ops and np.array_equal(draw(0), draw(1))}
    return (
        [node.name for node in graph.nodes() if node.op in stuck and "CPU" not in node.device]
        if stuck
        else []
    )
