"""Compares eager ops with the CPU, one by one. Errors do not compound in one op, so a wrong one is known by name."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.checker import Pair, gist_of
from macml.callbacks.comparing.graph_engine import STUCK, stuck_among
from macml.callbacks.comparing.op_engine import OpEngine
from macml.callbacks.comparing.step_graph import is_random
from macml.callbacks.events import Fault, WorkBegan
from macml.runner.worker.backends.tensorflow.eager_ops import EagerOps, OpCall
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.checks import EAGER


class OpChecks:
    """The checks and samples of one attempt's eager ops."""

    def __init__(self, guard: Guard) -> None:
        self.heard = EagerOps(
            on_first=lambda: guard.report(WorkBegan(EAGER)),
            sample=self._sample,
            on_other_thread=lambda: guard.report_unchecked("the job makes steps on another thread"),
        )
        self._guard = guard
        self._comparisons = guard.checks.comparisons

    def listen(self) -> None:
        """Start to hear ops, and to sample them as they run."""
        self.heard.listen()

    def check_latest(self) -> list[str]:
        """Compare the latest call of each op that has run since the last time, and return the ops that agreed."""
        return [call.op for call in self.heard.take_latest() if self._check(call)]

    def _sample(self, call: OpCall) -> None:
        """Compare what an op has really given with the CPU's result, and check the op in full unless they agree."""
        with self._comparisons.apart_from_the_job(renews_patience=False):
            if not _real_result_agrees(call):
                self._check(call)

    def _check(self, call: OpCall) -> bool:
        """Run an op again on both devices, report a fault or a failure to run, and return whether it agreed."""
        try:
            fault = self._find_fault(call)
        except Exception as error:
            self._guard.report_unchecked(f"the op {call.op} cannot be run on both devices: {gist_of(error)}")
            return False
        if fault is not None:
            self.heard.stop()  # If the run goes on all the same, it is not verified.
            self._comparisons.report_fault(fault)
        return fault is None

    def _find_fault(self, call: OpCall) -> Fault | None:
        """Return what is wrong with an op on the GPU, or None. Raises if it cannot be compared."""
        if is_random(
            call.op
        ):  # Each device draws its own series, so all there is to ask is that it moves on.
            return replace(STUCK, op=call.op, layers=(call.op,)) if stuck_among([call.op]) else None
        engine = OpEngine(call.op, call.attributes, len(call.outputs or ()), call.inputs)
        try:
            return self._comparisons.checker.find_fault(engine, call.inputs, is_warm=True)
        except FloatingPointError:
            # The CPU makes no finite number of these inputs. The GPU agrees if it has made none either.
            if any(np.isfinite(one).any() for one in engine.as_trial(call.outputs).outputs):
                raise
            return None


def _real_result_agrees(call: OpCall) -> bool:
    """Return whether the op's real outputs are the CPU's. That cannot be told of one that draws or reads a variable."""
    if is_random(call.op) or any(tensor.dtype == tf.resource for tensor in call.inputs):
        return False
    with contextlib.suppress(Exception):  # The full check then says why.
        engine = OpEngine(call.op, call.attributes, len(call.outputs), call.inputs)
        return not Pair(
            engine.reference(call.inputs), call.inputs, {}, engine.as_trial(call.outputs)
        ).is_suspect
    return False
