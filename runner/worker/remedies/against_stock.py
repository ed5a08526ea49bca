"""Compares a rewritten graph with the graph of stock Keras, on the CPU and on copies of the variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from macml.callbacks.comparing.checker import Checker
from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.callbacks.comparing.step_graph import PYTHON
from macml.callbacks.detectors.parity import is_float, wide
from macml.callbacks.engine import CannotCompare, State

# Both graphs run on one device, so they get a tenth of the tolerance that two devices get.
_SHARE_OF_TOLERANCE = 0.1
# Loss scaling, gradient accumulation and warm-up all begin with steps that move no weight.
_MOST_STEPS = 20


class _RewrittenEngine(GraphEngine):
    """A rewritten graph on the CPU, whose reference is the stock graph."""

    def __init__(self, function: Any, stock: GraphEngine) -> None:
        super().__init__(function, "cpu")
        self._stock = stock

    def reference(self, batch: Any) -> GraphEngine:
        """Return the engine of the stock graph, which this one is compared with."""
        return self._stock


def trace_and_compare(
    stock: Any, trace_rewritten: Callable[[], Any], arguments: Sequence[Any], *, must_move_weights: bool
) -> Any | None:
    """Trace the rewritten graph, and return it if it gives the stock graph's results up to rounding.

    With `must_move_weights`, steps are repeated on the same batch until a second or later one has followed a change
    of the weights, since an optimizer's first step leaves out most of its formula. Raises if the two cannot be compared.
    """
    reference = GraphEngine(stock, "cpu")
    if reference.graph.obstacle is not None:
        raise CannotCompare(reference.graph.obstacle)
    if not reference.graph.ops.isdisjoint(PYTHON):
        raise CannotCompare("it calls Python from inside its graph")
    rewritten = _RewrittenEngine(trace_rewritten(), reference)
    checker = Checker(share_of_tolerance=_SHARE_OF_TOLERANCE)
    state = {**rewritten.read(arguments), **reference.read(arguments)}
    has_moved = not must_move_weights
    for _ in range(_MOST_STEPS):
        excesses = checker.compare(rewritten, arguments, state)
        if any(excess.ratio > 1 for excess in excesses):
            return None
        if not excesses:
            raise CannotCompare("it has no result that could be compared")
        if has_moved:
            return rewritten.function
        written = reference.trial(arguments, state).state
        # Fused ops and Keras's formulas part ways once a moment is infinite, and no gap can be measured there.
        if not all(
            np.isfinite(wide(array)).all() for array in written.values() if array.ndim and is_float(array)
        ):
            raise CannotCompare("Keras's own update overflows")
        has_moved = _any_weight_differs(state, written)
        state |= {key: replace(state[key], array=array) for key, array in written.items()}
    raise CannotCompare(f"{_MOST_STEPS} steps have moved no weight")


def _any_weight_differs(before: State, after: Any) -> bool:
    """Return whether any weight has another value in `after` than it had in `before`."""
    return any(before[key].is_weight and not np.array_equal(before[key].array, after[key]) for key in after)
