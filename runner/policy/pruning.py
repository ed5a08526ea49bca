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
class Work:
    starts: float = 0.0
    """Each costs an import, the data and a trace, however few steps follow."""
    runs: float = 0.0
    """The steps, counted in full runs."""

    def __add__(self, other: Work) -> Work:
        return Work(self.starts + other.starts, self.runs + other.runs)

    def __mul__(self, factor: float) -> Work:
        return Work(self.starts * factor, self.runs * factor)


def seconds_for(left: Work, done: Work, seconds: float, in_steps: float) -> float:
    """`done` took `seconds`, of which the share `in_steps` went into steps."""
    by_starts = left.starts / done.starts
    by_steps = left.runs / done.runs if done.runs else by_starts
    return seconds * (in_steps * by_steps + (1 - in_steps) * by_starts)


ONE_IN = 3
"""So many candidates share each place in the next round."""


@dataclass(frozen=True)
class Curve:
    trial: str
    epochs: int
    """Of its full run."""
    scores: Sequence[float] = ()
    """After each epoch so far. Lower is better."""
    keeps_best: bool = False
    finished: bool = False
    failed: bool = False

    def has_reached(self, epoch: int | None) -> bool:
        """None is the end of its run."""
        return (
            self.finished
            or self.failed
            or (epoch is not None and epoch <= len(self.scores) and epoch < self.epochs)
        )

    def score_at(self, epoch: int) -> float:
        scores = [score if math.isfinite(score) else math.inf for score in self.scores[:epoch]] or [math.inf]
        return min(scores) if self.keeps_best else scores[-1]


Candidate = Sequence[Curve]
"""Its folds and seeds, in the order that all candidates share."""


@dataclass(frozen=True)
class Round:
    trials: list[str]
    """Those that run now. With none, the halving is over."""
    until: int | None = None
    """The epoch after which they pause."""
    pruned: Mapping[str, int] = field(default_factory=dict)
    """The trials that are out, each with the epoch at which it was judged."""
    work: Work = field(default_factory=Work)
    later: Work = field(default_factory=Work)


def cuts(candidates: int, epochs: int) -> list[tuple[int, int]]:
    """Each epoch at which candidates are compared, and how many go on from there."""
    found, last = [], 0
    # A few candidates need only the later cut, where more is known.
    for divisor in (ONE_IN**2, ONE_IN)[candidates <= ONE_IN :]:
        epoch = max(1, round(epochs / divisor))
        if candidates > 1 and last < epoch < epochs:
            candidates, last = math.ceil(candidates / ONE_IN), epoch
            found.append((epoch, candidates))
    return found


def work_from(epoch: int, candidates: int, trials_each: float, epochs: int) -> Work:
    """What the rounds that start at this epoch or later will take."""
    stages = [(0, candidates), *cuts(candidates, epochs)]
    ends = [*(start for start, _ in stages[1:]), epochs]
    work = Work()
    for (start, going_on), end in zip(stages, ends, strict=True):
        if start >= epoch:
            work += Work(1, (end - start) / epochs) * (going_on * trials_each)
    return work


def next_round(candidates: Sequence[Candidate]) -> Round:
    curves = [curve for candidate in candidates for curve in candidate]
    epochs, shared = max(curve.epochs for curve in curves), min(map(len, candidates))
    alive, pruned = list(candidates), dict[str, int]()
    for epoch, places in [*cuts(len(candidates), epochs), (None, 0)]:
        waiting = [curve for candidate in alive for curve in candidate if not curve.has_reached(epoch)]
        if waiting or epoch is None:
            left = sum(min(epoch or epochs, curve.epochs) - len(curve.scores) for curve in waiting)
            later = work_from(epoch or epochs, len(candidates), len(curves) / len(candidates), epochs)
            return Round(
                [curve.trial for curve in waiting], epoch, pruned, Work(len(waiting), left / epochs), later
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
