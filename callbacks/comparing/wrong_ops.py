"""Finds the kinds of op that make a step wrong, by running it with some of them on the CPU.

One wrong kernel may serve many layers of several classes, and a wrong layer hides those after it. So the search asks
the question that the remedy will ask: is the whole step right with these ops on the CPU?
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from macml.callbacks.comparing import recurrent_reference
from macml.callbacks.comparing.step_graph import PYTHON, functions_of, is_random

# With more than this on the CPU, the GPU has little left to do.
MOST_WRONG_OPS = 6
_COMPUTE_NOTHING = {
    "Const",
    "Identity",
    "IdentityN",
    "NoOp",
    "Shape",
    "ShapeN",
    "StopGradient",
    "EnsureShape",
}


def movable_ops(nodes: Iterable[Any]) -> list[str]:
    """Return the kinds of op among these nodes that could run on the CPU while the variables stay on the GPU."""
    ops = {node.op for node in nodes if "CPU" not in node.device and not any(functions_of(node))}
    return sorted(filter(_is_movable, ops))


def _is_movable(op: str) -> bool:
    """Return whether an op computes plain tensors from plain tensors, and has a kernel for the CPU."""
    definition = op_def_registry.get(op)
    if definition is None or definition.is_stateful or is_random(op):
        return False
    handles = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
    if any(argument.type in handles for argument in (*definition.input_arg, *definition.output_arg)):
        return False
    return op not in {*_COMPUTE_NOTHING, *PYTHON, *recurrent_reference.OPS}


def find_wrong_ops(
    suspects: list[str], all_ops: list[str], agrees_with: Callable[[Collection[str]], bool]
) -> tuple[str, ...]:
    """Return a few ops that are enough to move and of which none can be spared, or () if there are no such.

    `agrees_with` says whether the step is right with the given ops on the CPU. Each call compiles a graph, so the
    `suspects` are tried first, and each wrong op is found by bisection.
    """
    is_cure = functools.cache(agrees_with)
    ops = suspects if suspects and is_cure(frozenset(suspects)) else list(dict.fromkeys(suspects + all_ops))
    if not is_cure(frozenset(ops)):
        return ()
    found: list[str] = []
    # What must stay true: `found` and `ops` together are a cure.
    while not is_cure(frozenset(found)):
        if len(found) == MOST_WRONG_OPS:
            return ()
        too_few = 0
        enough = len(ops)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if is_cure(frozenset(found + ops[:middle])):
                enough = middle
            else:
                too_few = middle
        found.append(ops[enough - 1])
        ops = ops[: enough - 1]
    return tuple(sorted(found))
