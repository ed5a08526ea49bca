"""Compares an engine with the CPU, and times it."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from macml.callbacks.detectors import parity
from macml.callbacks.detectors.parity import Excess, Key, wide
from macml.callbacks.engine import CannotCompare, Engine, State, TrialResult
from macml.callbacks.events import Fault, FaultKind

_TIMING_SECONDS = 0.03
_MOST_TIMINGS = 5
_CONFIRMING_RUNS = 3
_LEAST_JITTER = 2e-5
# Enough to bring other ReLUs near zero, so that each run meets other rounding on the same batch.
_NUDGE = 1e-3


class Checker:
    """Compares engines with the CPU on single batches, times their steps, and adds up what the checks cost."""

    def __init__(
        self, turn: Callable[[Engine], None] = lambda engine: None, share_of_tolerance: float = 1.0
    ) -> None:
        """`turn` is told of an engine before it runs. `share_of_tolerance` narrows the least ones."""
        self._share = share_of_tolerance
        self._turn = turn
        self._cost = 0.0
        self._warm: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.compared: tuple[str, ...] = ()
        """The parts of a step that the latest check has compared."""
        self.closest = 0.0
        """The largest gap so far, as a share of its tolerance."""

    def add_cost(self, seconds: float) -> None:
        """Count the seconds of a check that was made by other means."""
        self._cost += seconds

    def take_cost(self) -> float:
        """Return the seconds that checks have cost since the last call, without the first runs of their graphs."""
        cost = self._cost
        self._cost = 0.0
        return cost

    def seconds_per_step(self, engine: Engine, batch: Any) -> float:
        """Time a few rehearsals of a step on `engine`, after a warm-up, and return the fastest."""
        self._turn(engine)
        if engine not in self._warm:
            engine.rehearse(batch)
            self._warm.add(engine)
        times = [engine.rehearse(batch)]
        while len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS:
            times.append(engine.rehearse(batch))
        return min(times)

    def find_fault(self, engine: Engine, batch: Any, is_warm: bool = False) -> Fault | None:
        """Compare one step on `engine` with the CPU's, and return the diagnosed fault, or None if they agree."""
        began = time.monotonic()
        engine.reference(batch)  # It may have to be traced, which is no part of the engine's turn.
        self._turn(engine)
        state = engine.read(batch)
        found = self.compare(engine, batch, state)
        # An engine's first run prepares its graph, which no later check pays for.
        self._cost += (time.monotonic() - began) * (is_warm or engine in self._warm)
        self._warm.add(engine)
        self.compared = tuple(dict.fromkeys(excess.key[0] for excess in found))
        self.closest = max([self.closest, *(excess.ratio for excess in found)])
        fault = fault_of(found, engine.name)

        def list_differing_outputs(other: Engine) -> list[int]:
            """Compare another engine from the same state, and return the indices of the outputs that differ
            from the CPU's.
            """
            wrong = (excess.key for excess in self.compare(other, batch, state) if excess.ratio > 1)
            return sorted(int(name.rpartition("#")[2]) for _, name in wrong)

        self._turn(engine)
        return engine.diagnose(fault, list_differing_outputs)

    def compare(self, engine: Engine, batch: Any, state: State) -> list[Excess]:
        """Return each tensor's gap from the reference, beside its tolerance. A suspect run is made again."""
        reference = engine.reference(batch)
        seen: list[parity.Gaps] = []
        noise: list[parity.Gaps] = []
        for run in range(_CONFIRMING_RUNS):
            start = _perturb_state(state, _NUDGE, run) if run else state
            self._turn(engine)
            theirs = engine.trial(batch, start)
            self._turn(reference)
            pair = Pair(reference, batch, start, theirs)
            seen.append(pair.gaps)
            if not run and not pair.exceeds(self._share):
                break
            noise.append(pair.noise(run))
        return parity.excesses(seen, noise, pair.epsilon, self._share)


class Pair:
    """One trial, beside the CPU's from the same state. It runs only the CPU, and may do so on any thread."""

    def __init__(self, reference: Engine, batch: Any, state: State, theirs: TrialResult) -> None:
        self._reference = reference
        self._batch = batch
        self._state = state
        self._cpus = reference.trial(batch, state, theirs.gradients)
        self.epsilon = getattr(reference, "epsilon", 0.0)
        self._right, self._least = _numbers_to_compare(self._cpus, state, self._cpus)
        self.gaps = self._gaps_of(theirs, state)
        results = [one for one in map(wide, (*self._cpus.outputs, *self._cpus.gradients)) if one.size]
        if results and all(parity.is_float(one) and not np.isfinite(one).any() for one in results):
            raise FloatingPointError("the CPU's numbers are not finite with these weights")

    @property
    def is_suspect(self) -> bool:
        """Whether some gap is above its least tolerance, so that rounding alone may not explain it."""
        return self.exceeds(1.0)

    def exceeds(self, share_of_tolerance: float) -> bool:
        """Return whether some gap is above this share of its least tolerance."""
        return any(
            excess.ratio > 1 for excess in parity.excesses([self.gaps], (), self.epsilon, share_of_tolerance)
        )

    def noise(self, seed: int) -> parity.Gaps:
        """Return the gaps that rounding alone causes in this step.

        They are measured by running the CPU against itself, with the weights slightly changed.
        """
        start = _perturb_state(self._state, max(_LEAST_JITTER, 2 * self.epsilon), _CONFIRMING_RUNS + seed)
        return self._gaps_of(self._reference.trial(self._batch, start, self._cpus.gradients), start)

    def excesses(self) -> list[Excess]:
        """Return each gap of this very trial beside its tolerance, which is widened by the CPU's own noise.

        The engine is not run again, since a fault that has passed would not show a second time.
        """
        return parity.excesses([self.gaps], list(map(self.noise, range(_CONFIRMING_RUNS))), self.epsilon)

    def _gaps_of(self, trial: TrialResult, start: State) -> parity.Gaps:
        """Return how far each tensor of a trial, made from the state `start`, is from the CPU's."""
        # What one side lacks, as after fewer turns of a loop, is as far off as can be.
        numbers = {
            **dict.fromkeys(self._right, np.zeros(0)),
            **_numbers_to_compare(trial, start, self._cpus)[0],
        }
        return parity.gaps(numbers, self._right, self._least)


def fault_of(found: Sequence[Excess], device: str) -> Fault | None:
    """Return a wrong-result fault that describes the worst gap above its tolerance, or None if there is none."""
    if (worst := parity.worst_mismatch(found)) is None:
        return None
    evidence = parity.sentence(worst, "the GPU" if device == "gpu" else device.upper())
    in_update = worst.key[0] == "update" and any(excess.key[0] == "gradient" for excess in found)
    return Fault(FaultKind.WRONG_RESULT, evidence, in_update=in_update)


def _numbers_to_compare(
    trial: TrialResult, start: State, cpus: TrialResult
) -> tuple[parity.Numbers, dict[Key, float]]:
    """Return a trial's outputs, gradients and changes of variables by key, and the least change that each can show.

    The least change follows from the variable's own precision.
    """
    numbers: dict[Key, np.ndarray] = {}
    least: dict[Key, float] = {}
    for index, output in enumerate(trial.outputs):
        numbers["loss" if parity.is_float(output) and not output.ndim else "output", f"#{index}"] = wide(
            output
        )
    for name, gradient in zip(cpus.gradient_names, trial.gradients, strict=False):
        numbers["gradient", name] = wide(gradient)
    # With no optimizer in sight, a weight's change stands for its gradient, and moments are left alone.
    has_own_update = not cpus.gradients and any(start[handle].is_weight for handle in cpus.state)
    for handle in cpus.state.keys() & trial.state.keys():
        before = start[handle]
        after = trial.state[handle]
        is_metric = not (after.ndim or before.is_weight)
        name = f"of {before.name}#{handle}"
        if not parity.is_float(after):
            numbers["update", name] = after
        elif is_metric or before.is_weight or not has_own_update:
            part = "loss" if is_metric else "gradient" if has_own_update else "update"
            is_alike = after.shape == before.array.shape
            numbers[part, name] = wide(after) - wide(before.array) if is_alike else wide(after)
            least[part, name] = parity.least_change(part, before.array)
    return numbers, least


def _perturb_state(state: State, share: float, seed: int) -> State:
    """Return a copy of the state with seeded noise of relative size `share` on each float array but the scalars."""
    random = np.random.default_rng(seed)

    def perturb(array: np.ndarray) -> np.ndarray:
        """Multiply each element by a random factor close to 1, keeping the dtype."""
        return (array * (1 + share * random.standard_normal(array.shape, np.float32))).astype(array.dtype)

    return {
        handle: replace(one, array=perturb(one.array))
        if parity.is_float(one.array) and one.array.ndim
        else one
        for handle, one in state.items()
    }


def gist_of(error: Exception) -> str:
    """Return one line that says why a comparison could not be made, taken from the error that ended it."""
    if isinstance(error, (CannotCompare, FloatingPointError)):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [before for before, line in itertools.pairwise(lines) if line.startswith("[[")]
    return f"{type(error).__name__}: {(causes or lines or [''])[0][:300]}"
