"""Computes a row of every batch of a prediction again on the CPU. That tests the real answers, and no copy."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.checker import Pair, fault_of
from macml.callbacks.comparing.graph_engine import GraphEngine, engine_of
from macml.callbacks.engine import State, TrialResult
from macml.runner.worker.guard.attempt import Guard

_ROWS_IN_A_CALL = 64


class Rows:
    """Keeps one random row of each predicted batch, and has the CPU confirm their answers.

    The model's weights must stay as they are while this lives.
    """

    def __init__(self, guard: Guard, predict: Any) -> None:
        """`predict` is a `tf.function` of one batch, and of no one else's."""
        self._guard = guard
        self._predict = predict
        self._random = np.random.default_rng(0)
        self._kept: list[tuple[list[np.ndarray], list[np.ndarray]]] = []
        self._state: State | None = None
        self._kind: Any = None
        self.are_independent = True
        """Once false, only whole steps are checked."""

    def add(self, x: Any, outputs: Any) -> None:
        """Keep one random row of a batch with its answers, and confirm the kept rows on the CPU once there are enough."""
        if not (self.are_independent and self._guard.is_checked and self._guard.settings.fallback.parity):
            return
        inputs, answers = (
            [np.asarray(one) for one in tf.nest.flatten(n) if one is not None] for n in (x, outputs)
        )
        if len({one.shape[:1] for one in (*inputs, *answers)}) > 1 or not inputs[0].ndim:
            self.are_independent = False
        elif len(inputs[0]):
            kind = [(one.shape[1:], object if one.dtype.kind in "SU" else one.dtype) for one in inputs]
            if kind != self._kind:
                self.confirm()
            if not self._kept:
                self._guard.checks.run_before_next_check(self.confirm)
            row = [self._random.integers(len(inputs[0]))]
            self._kept.append(([one[row] for one in inputs], [one[row] for one in answers]))
            self._kind = kind
            self._x = x
            self._latest = inputs
            if len(self._kept) == _ROWS_IN_A_CALL:
                self.confirm()

    def confirm(self) -> None:
        """Compute the kept rows again on the CPU, and report a wrong result if the answers differ.

        If rows turn out to depend on the rest of their batch, checking by rows is given up.
        """
        if not self._kept:
            return
        inputs, answers = (
            [np.concatenate(parts) for parts in zip(*side, strict=True)]
            for side in zip(*self._kept, strict=True)
        )
        self._kept = []
        self.are_independent = False
        fault = None
        with (
            self._guard.checks.comparisons.apart_from_the_job(renews_patience=False),
            contextlib.suppress(Exception),
        ):
            cpu = self._reference(inputs)
            self._state = state = self._state or {
                k: v for k, v in cpu.read(inputs).items() if k in cpu.variables
            }
            if not (cpu.graph.draws or cpu.graph.has_hidden_state or cpu.written):
                pair = Pair(cpu, inputs, state, TrialResult(answers, (), {}))
                fault = fault_of(pair.excesses(), "gpu") if pair.is_suspect else None
                self.are_independent = fault is None or all(
                    _rows_are_independent(cpu, one, state) for one in (inputs, self._latest)
                )
        if fault is not None and self.are_independent:
            self.are_independent = False
            self._guard.checks.report_wrong_result(fault)

    def _reference(self, inputs: list[np.ndarray]) -> GraphEngine:
        """Return a CPU engine for the predict function, traced for any number of rows."""
        specs = iter(tf.TensorSpec([None, *shape], tf.as_dtype(dtype)) for shape, dtype in self._kind)
        signature = tf.nest.map_structure(lambda leaf: None if leaf is None else next(specs), self._x)
        return engine_of(self._predict.get_concrete_function(signature)).reference(inputs)


def _rows_are_independent(cpu: GraphEngine, batch: list[np.ndarray], state: State) -> bool:
    """Return whether, on the CPU, a batch's first and last rows get the same answers with and without the others."""
    whole = cpu.trial(batch, state).outputs
    pairs = (
        Pair(cpu, [one[[row]] for one in batch], state, TrialResult([one[[row]] for one in whole], (), {}))
        for row in (0, -1)
    )
    return not any(pair.is_suspect for pair in pairs)
