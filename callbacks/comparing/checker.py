"""Compares an engine with the CPU, times it, and spaces the checks."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from macml.callbacks.detectors import parity
from macml.callbacks.detectors.parity import Excess, Key, wide
from macml.callbacks.engine import CannotCompare, Engine, State, Trial
from macml.callbacks.events import Fault, FaultKind

_TIMING_SECONDS, _MOST_TIMINGS = 0.03, 5
_CONFIRMING_RUNS = 3
_LEAST_JITTER = 2e-5
# Enough to bring other ReLUs near zero, so that each run meets other rounding on the same batch.
_NUDGE = 1e-3


class Checker:
    def __init__(self, turn: Callable[[str], None] = lambda name: None) -> None:
        """`turn` is told an engine's name before that engine runs."""
        self._turn, self._schedule, self._cost = turn, parity.Schedule(), 0.0
        self._warm: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.closest = 0.0
        """The largest gap so far, as a share of its tolerance."""

    def is_due(self, loss: float | None = None) -> bool:
        return self._schedule.due(time.monotonic(), loss)

    def rest(self, since_a_crash: float | None = None, before_it: float = 0.0) -> None:
        """Put off the next check, by what those since the last rest have cost."""
        self._schedule.checked(time.monotonic(), self._cost, since_a_crash, before_it)
        self._cost = 0.0

    def seconds_per_step(self, engine: Engine, batch: Any) -> float:
        self._turn(engine.name)
        if engine not in self._warm:
            engine.rehearse(batch)
            self._warm.add(engine)
        times = [engine.rehearse(batch)]
        while len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS:
            times.append(engine.rehearse(batch))
        return min(times)

    def find_fault(self, engine: Engine, batch: Any) -> Fault | None:
        began, state = time.monotonic(), engine.read(batch)
        found = self._compare(engine, batch, state)
        # An engine's first run prepares its graph, which no later check pays for.
        self._cost += (time.monotonic() - began) * (engine in self._warm)
        self._warm.add(engine)
        self.closest = max([self.closest, *(excess.ratio for excess in found)])
        fault = None
        if (worst := parity.worst_mismatch(found)) is not None:
            evidence = parity.sentence(worst, "the GPU" if engine.name == "gpu" else engine.name.upper())
            fault = Fault(FaultKind.WRONG_RESULT, evidence, in_update=worst.key[0] == "update")

        def differing(other: Engine) -> list[int]:
            wrong = (excess.key for excess in self._compare(other, batch, state) if excess.ratio > 1)
            return sorted(int(name.rpartition("#")[2]) for _, name in wrong)

        self._turn(engine.name)
        return engine.diagnose(fault, differing)

    def _compare(self, engine: Engine, batch: Any, state: State) -> list[Excess]:
        """Each tensor's gap beside its tolerance. Only a first sign of trouble pays for more runs."""
        reference, seen, noise = engine.reference(batch), list[parity.Gaps](), list[parity.Gaps]()
        epsilon = getattr(reference, "epsilon", 0.0)

        def trial(on: Engine, start: State, gradients: Any = ()) -> Trial:
            self._turn(on.name)
            return on.trial(batch, start, gradients)

        for run in range(_CONFIRMING_RUNS):
            start = _shaken(state, _NUDGE, run) if run else state
            theirs = trial(engine, start)
            cpus = trial(reference, start, theirs.gradients)
            if not all(np.isfinite(output).all() for output in cpus.outputs):
                raise FloatingPointError("the CPU's numbers are not finite with these weights")
            right, least = _numbers(cpus, start, cpus)
            seen.append(parity.gaps(_numbers(theirs, start, cpus)[0], right, least))
            if not run and all(excess.ratio <= 1 for excess in parity.excesses(seen, epsilon=epsilon)):
                break
            # What rounding alone does to this step: the CPU against itself, with the weights slightly changed.
            jittered = _shaken(start, max(_LEAST_JITTER, 2 * epsilon), _CONFIRMING_RUNS + run)
            noise.append(parity.gaps(_numbers(trial(reference, jittered), jittered, cpus)[0], right, least))
        return parity.excesses(seen, noise, epsilon)


def _numbers(trial: Trial, start: State, cpus: Trial) -> tuple[parity.Numbers, dict[Key, float]]:
    """What a trial gave, and for each variable the least change that its own precision can show."""
    numbers: dict[Key, np.ndarray] = {}
    least: dict[Key, float] = {}
    for index, output in enumerate(trial.outputs):
        numbers["output" if output.ndim else "loss", f"#{index}"] = wide(output)
    for name, gradient in zip(cpus.gradient_names, trial.gradients, strict=True):
        numbers["gradient", name] = wide(gradient)
    for handle in cpus.state.keys() & trial.state.keys():
        before = start[handle]
        # With no optimizer in sight, a weight's change stands for its gradient, and moments are left alone.
        if parity.is_float(before.array) and (cpus.gradients or before.is_weight or not before.array.ndim):
            is_metric = not (before.array.ndim or before.is_weight)
            part = "loss" if is_metric else "update" if cpus.gradients else "gradient"
            key = part, f"of {before.name}#{handle}"
            numbers[key] = wide(trial.state[handle]) - wide(before.array)
            least[key] = parity.least_change(part, before.array)
    return numbers, least


def _shaken(state: State, share: float, seed: int) -> State:
    random = np.random.default_rng(seed)

    def shaken(array: np.ndarray) -> np.ndarray:
        return (array * (1 + share * random.standard_normal(array.shape, np.float32))).astype(array.dtype)

    return {
        handle: replace(one, array=shaken(one.array))
        if parity.is_float(one.array) and one.array.ndim
        else one
        for handle, one in state.items()
    }


def gist_of(error: Exception) -> str:
    """Why a comparison could not be made, in one line."""
    if isinstance(error, (CannotCompare, FloatingPointError)):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [before for before, line in itertools.pairwise(lines) if line.startswith("[[")]
    return f"{type(error).__name__}: {(causes or lines or [''])[0][:300]}"
