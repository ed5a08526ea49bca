"""Successive halving: from the trials' learning curves to who runs next, how far, and who is pruned.

It keeps no state. So a killed sweep decides again just as it did, and new candidates or another objective simply
give another answer, in which a pruned trial may go on.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TrialWork:
    """An amount of a sweep's work, from which its time is estimated."""

    starts: float = 0.0
    """How many trials are started. Each costs an import, the data and a trace, however few steps follow."""
    runs: float = 0.0
    """The steps, counted in full runs."""

    def __add__(self, other: TrialWork) -> TrialWork:
        """Return the sum of two amounts of work."""
        return TrialWork(self.starts + other.starts, self.runs + other.runs)

    def __mul__(self, factor: float) -> TrialWork:
        """Return this amount of work scaled by `factor`."""
        return TrialWork(self.starts * factor, self.runs * factor)


def seconds_for(left: TrialWork, done: TrialWork, seconds: float, in_steps: float) -> float:
    """Estimate the seconds that the work `left` will take, given that `done` took `seconds`, the share
    `in_steps` of them in steps.
    """
    by_starts = left.starts / done.starts
    by_steps = left.runs / done.runs if done.runs else by_starts
    return seconds * (in_steps * by_steps + (1 - in_steps) * by_starts)


REDUCTION_FACTOR = 3
"""One in this many candidates goes on to the next round."""


@dataclass(frozen=True)
class Curve:
    """One trial's scores so far."""

    trial: str
    epochs: int
    """The length of its full run."""
    scores: Sequence[float] = ()
    """After each epoch so far. Lower is better."""
    keeps_best: bool = False
    finished: bool = False
    failed: bool = False

    def has_reached(self, epoch: int | None) -> bool:
        """Return whether the trial need not run any more to be judged at `epoch`. None stands for the end of its run."""
        return (
            self.finished
            or self.failed
            or (epoch is not None and epoch <= len(self.scores) and epoch < self.epochs)
        )

    def score_at(self, epoch: int) -> float:
        """Return the trial's score after `epoch` epochs, or its best so far if it keeps the best.

        A missing score is infinite.
        """
        scores = [score if math.isfinite(score) else math.inf for score in self.scores[:epoch]] or [math.inf]
        return min(scores) if self.keeps_best else scores[-1]


Candidate = Sequence[Curve]
"""Its folds and seeds, in the order that all candidates share."""


@dataclass(frozen=True)
class Round:
    """What a pruned sweep does next."""

    trials: list[str]
    """Those that run now. With none, the halving is over."""
    until: int | None = None
    """The epoch after which they pause."""
    pruned: Mapping[str, int] = field(default_factory=dict)
    """The trials that are out, each with the epoch at which it was judged."""
    work: TrialWork = field(default_factory=TrialWork)
    later: TrialWork = field(default_factory=TrialWork)


def cuts(candidates: int, epochs: int) -> list[tuple[int, int]]:
    """Return each epoch at which candidates are compared, with how many of them go on from there."""
    found = []
    last = 0
    # A few candidates need only the later cut, where more is known.
    divisors = (
        [REDUCTION_FACTOR] if candidates <= REDUCTION_FACTOR else [REDUCTION_FACTOR**2, REDUCTION_FACTOR]
    )
    for divisor in divisors:
        epoch = max(1, round(epochs / divisor))
        if candidates > 1 and last < epoch < epochs:
            candidates = math.ceil(candidates / REDUCTION_FACTOR)
            last = epoch
            found.append((epoch, candidates))
    return found


def work_from(epoch: int, candidates: int, trials_each: float, epochs: int) -> TrialWork:
    """Return the work of all the rounds that start at this epoch or later."""
    stages = [(0, candidates), *cuts(candidates, epochs)]
    ends = [*(start for start, _ in stages[1:]), epochs]
    work = TrialWork()
    for (start, going_on), end in zip(stages, ends, strict=True):
        if start >= epoch:
            work += TrialWork(1, (end - start) / epochs) * (going_on * trials_each)
    return work


def next_round(candidates: Sequence[Candidate]) -> Round:
    """Apply successive halving to the curves so far, and return which trials run next, how far, and which are pruned."""
    curves = [curve for candidate in candidates for curve in candidate]
    epochs = max(curve.epochs for curve in curves)
    shared = min(map(len, candidates))
    alive = list(candidates)
    pruned: dict[str, int] = {}
    for epoch, places in [*cuts(len(candidates), epochs), (None, 0)]:
        waiting = [curve for candidate in alive for curve in candidate if not curve.has_reached(epoch)]
        if waiting or epoch is None:
            left = sum(min(epoch or epochs, curve.epochs) - len(curve.scores) for curve in waiting)
            later = work_from(epoch or epochs, len(candidates), len(curves) / len(candidates), epochs)
            return Round(
                [curve.trial for curve in waiting],
                epoch,
                pruned,
                TrialWork(len(waiting), left / epochs),
                later,
            )
        # One that has failed, also in a later round, leaves its place to the next best.
        sound = [candidate for candidate in alive if not any(curve.failed for curve in candidate)]
        sound.sort(
            key=lambda candidate: statistics.fmean(curve.score_at(epoch) for curve in candidate[:shared])
        )
        kept = {candidate[0].trial for candidate in sound[:places]}
        pruned |= {curve.trial: epoch for one in alive if one[0].trial not in kept for curve in one}
        alive = [candidate for candidate in alive if candidate[0].trial in kept]
    raise AssertionError("The last round has no cut.")
