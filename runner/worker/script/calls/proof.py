"""Proves that a fit call computes what its record did, by computing some steps again.

A *witness* is a short account of what one step gave. One is of the call's real first step. Two are trials on the CPU
with fixed draws, so they hold on any device: of the first batch, from the first weights and from the checkpoint's.
"""

from __future__ import annotations

import hashlib
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from macml.callbacks import keras_compat
from macml.callbacks.detectors import parity
from macml.runner.data.sampling import evenly_spaced
from macml.runner.worker.backends.step_function import TracedStep
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.training_state import Arrays

Witness = dict[str, Any]
_SAMPLES = 16
# On the CPU, trials cost each call another graph. Past this, its record is proved by its first step alone.
_SPARE_SECONDS, _SPARE_SHARE = 1.5, 0.02


def witness(guard: Guard, outputs: Sequence[Any], before: Arrays, after: Arrays) -> Witness:
    """Return an account of one step: a digest of every bit, and enough numbers to compare it across devices."""
    digest = hashlib.sha256()
    changes = {}
    for array in (*map(np.asarray, outputs), *(after[name] for name in sorted(after))):
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    for name in sorted(before.keys() & after.keys()):
        if after[name].dtype.kind == "f" and after[name].shape == before[name].shape:
            places = evenly_spaced(after[name].size, _SAMPLES)
            changes[name] = (after[name].ravel()[places] - before[name].ravel()[places]).tolist()
    logs = [float(one) for one in map(np.asarray, outputs) if one.dtype.kind == "f" and not one.ndim]
    return {
        "arithmetic": _arithmetic(guard),
        "bits": digest.hexdigest()[:16],
        "logs": logs,
        "changes": changes,
    }


def agree(now: Witness, recorded: Witness, epsilon: float = 0.0) -> bool:
    """Return whether two witnesses are of the same step: bit for bit on the same CPU, or else within rounding."""
    if now["arithmetic"] is not None and now["arithmetic"] == recorded["arithmetic"]:
        return now["bits"] == recorded["bits"]

    def ratios(part: str, ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> list[float]:
        """Return how far each of our values is from the recorded one, as a multiple of what rounding allows."""
        found, right = (
            {(part, str(name)): np.array(side.get(name, ())) for name in theirs} for side in (ours, theirs)
        )
        moved = {key: values for key, values in right.items() if part == "loss" or values.any()}
        return [excess.ratio for excess in parity.excesses([parity.gaps(found, moved)], epsilon=epsilon)] or [
            0.0
        ]

    logs = ratios("loss", dict(enumerate(now["logs"])), dict(enumerate(recorded["logs"])))
    # The median, since Adam blows up the rounding in a gradient that is truly zero.
    updates = statistics.median(ratios("update", now["changes"], recorded["changes"]))
    return len(now["logs"]) == len(recorded["logs"]) and max(logs) <= 1 and updates <= 1


def _arithmetic(guard: Guard) -> str | None:
    """Return text that is the same in two processes that give the same bits, or None on a GPU, which promises none."""
    versions = guard.backend.versions()
    facts = (
        versions.get("torch") or versions["tensorflow"],
        keras.__version__,
        platform.machine(),
        guard.assignment.threads,
    )
    return repr([*facts, guard.plan.without("cpu").remedies]) if guard.plan.is_reference else None


class Proof:
    """Makes and tests the witnesses of one fit call. It is created just before the call's first step."""

    seconds_spent = 0.0
    """On trials, by all the calls of this process."""

    def __init__(self, guard: Guard, state: StepState, traced: TracedStep) -> None:
        engine = traced.engine
        self.first_state = state.capture()
        self._guard = guard
        self._state = state
        self._inputs = traced.inputs
        self._may_draw = engine is None or engine.graph.draws or engine.graph.has_hidden_state
        self._engine = engine if traced.can_be_tried else None
        self._epsilon = engine.epsilon if engine else 0.0
        self._known: dict[str, Witness | None] = {}

    def goes_on_from(self, record: Mapping[str, Any]) -> None:
        """Adopt the witnesses of the checkpoint from which the call goes on."""
        self._known = {"real": None, "first": None, **record.get("witnesses", {})}
        self.first_state = {}

    def saw_a_step(self, logs: Mapping[str, Any]) -> None:
        """Keep a witness of the step that has just given these logs, if it is the call's first."""
        if "real" not in self._known:
            self._known["real"] = self._of_the_real_step(logs)

    def witnesses(self, arrays: Arrays) -> dict[str, Witness | None]:
        """Return the witnesses to be stored with a checkpoint of this state."""
        is_affordable = (
            self._guard.is_checked or Proof.seconds_spent < _SPARE_SECONDS + _SPARE_SHARE * self._guard.age
        )
        if is_affordable and "first" not in self._known:
            self._known["first"], self.first_state = self._trial(self.first_state), {}
        return self._known | {"last": self._trial(arrays) if is_affordable else None}

    def verdict(
        self,
        stored: Checkpoint,
        same_weights: bool,
        step: Callable[[], Any],
        logs: Mapping[str, Any],
    ) -> bool | None:
        """Return whether the call computes what the stored one did, or None if that cannot be told.

        `logs` are those of the record's first step, and `step` makes the call's first step for real.
        """
        recorded = stored.record.get("witnesses")
        if recorded is None:  # An earlier release kept only the logs.
            recorded = {"real": witness(self._guard, _values(logs), {}, {}) | {"arithmetic": None}}
        if recorded.get("last") and self._engine is not None:
            pairs = [(self._trial(stored.arrays), recorded["last"])]
            pairs += (
                [(self._trial(self.first_state), recorded["first"])]
                if same_weights and recorded["first"]
                else []
            )
        elif same_weights and recorded.get("real"):
            pairs = [(self._of_the_real_step(step()), recorded["real"])]
        else:
            return "witnesses" not in stored.record or None
        if all(now is not None and agree(now, then, self._epsilon) for now, then in pairs):
            return True
        # Another plan may lay the same draws out in another way. Under the same one, a trial's draws are fixed.
        arithmetic = _arithmetic(self._guard)
        is_tried_alike = (
            arithmetic is not None and (recorded.get("last") or {}).get("arithmetic") == arithmetic
        )
        return None if self._may_draw and not is_tried_alike else False

    def _of_the_real_step(self, logs: Mapping[str, Any]) -> Witness:
        """Return the witness of the first step, which has just run and given these logs."""
        return witness(self._guard, _values(logs), self.first_state, self._state.capture())

    def _trial(self, arrays: Arrays) -> Witness | None:
        """Run the first batch on the CPU from this state, and return its witness, or None if that cannot be done."""
        if self._engine is None:
            return None
        began, cpu = time.monotonic(), self._engine.reference(self._inputs)
        names = {id(keras_compat.tf_variable(v).handle): name for name, v in self._state.variables().items()}
        try:
            with self._guard.checks.checking_scope():
                start = {
                    handle: replace(now, array=_as_type_of(arrays[names[handle]], now.array))
                    if names.get(handle) in arrays
                    else now
                    for handle, now in cpu.read(self._inputs).items()
                }
                trial = cpu.trial(self._inputs, start)
        except Exception:  # As with the arrays of another model.
            return None
        finally:
            Proof.seconds_spent += time.monotonic() - began
        return witness(
            self._guard,
            trial.outputs,
            arrays,
            {names[key]: one for key, one in trial.state.items() if key in names},
        )


def _values(logs: Mapping[str, Any]) -> list[Any]:
    """Return the values of the logs, in the order of their names."""
    return [logs[name] for name in sorted(logs)]


def _as_type_of(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Return a stored array with the type of `like`, if storing has lost its own."""
    return array.view(like.dtype) if array.dtype.kind == "V" else array  # NumPy stores bfloat16 as raw bytes.
