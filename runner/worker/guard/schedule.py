"""When the GPU's work is compared with the CPU.

A comparison costs a step on the CPU, so not every step can have one. Full *checks* are spaced by their own cost.
Between them, *samples* look for a fault that comes and goes, as closely as a budget of time allows.

This module reads no clock. Every `now` is an argument, and counts the seconds since the attempt began.
"""

from __future__ import annotations

from dataclasses import dataclass

from macml.callbacks.detectors.parity import RestSchedule

LONGEST_STRETCH = 200
"""The most steps, or calls of one op, that lie between two samples while there is time for them."""


def gap_after(calls: int, share: int = 4) -> int:
    """Return how many calls may pass before the next sample. The gap grows, so a short run is sampled closely too."""
    return min(LONGEST_STRETCH, max(1, calls // share))


@dataclass
class TimeBudget:
    """An allowance of seconds: a fixed amount, and a share of the time that the attempt has run."""

    fixed_seconds: float
    share: float
    spent: float = 0.0

    def has_room(self, now: float, part: float = 1.0) -> bool:
        """Return whether less than this part of the allowance has been spent."""
        return self.spent < part * (self.fixed_seconds + self.share * now)


class CheckSchedule:
    """Says when the next check and the next sample are due, and how far apart the comparisons have been."""

    def __init__(self, seconds_to_last_fault: float | None = None) -> None:
        """`seconds_to_last_fault` is how long the attempt before this one lasted, if a fault ended it."""
        self.sample_budget = TimeBudget(3.0, 0.02)
        """For samples of training steps, whose CPU half runs in the background."""
        self.spare_budget = TimeBudget(1.5, 0.005)
        """For samples of evaluations and predictions, and for the check at the end of a short call."""
        self.steps = 0
        self.ops_sample_themselves = True
        """False once a back end has had no time for a sample of its eager ops that was due."""
        self._rests = RestSchedule()
        self._seconds_to_last_fault = seconds_to_last_fault
        self._total_steps: int | None = None
        self._sampled_at = 0
        self._compared_at = 0
        self._longest_stretch = 0

    @property
    def steps_to_next_sample(self) -> int:
        """How many more steps may be made before a sample is due. It is 0 or less once one is."""
        # A twentieth of a short run. One of unknown length counts as long as it has been so far.
        return self._sampled_at + gap_after(self._total_steps or self.steps, 20) - self.steps

    def count_steps(self, count: int, total: int | None) -> None:
        """Record that `count` more steps have been made, of a loop that will make `total` in all."""
        self.steps += count
        self._total_steps = total

    def note_sample_begun(self) -> None:
        """Record that the latest step is being sampled. It counts as compared only by `note_compared`."""
        self._sampled_at = self.steps

    def note_compared(self, step: int) -> None:
        """Record that a comparison made at this count of steps has run to its end."""
        self._longest_stretch = max(self._longest_stretch, step - self._compared_at)
        self._compared_at = max(self._compared_at, step)
        self._sampled_at = max(self._sampled_at, step)

    def take_longest_stretch(self, *, ops_only: bool = False) -> int:
        """Record a check of the latest step, and return the most steps between two comparisons since the last check.

        With `ops_only`, the steps were eager, and each op may have sampled itself along the way.
        """
        if ops_only and self.ops_sample_themselves:
            self._compared_at = max(self._compared_at, self.steps - LONGEST_STRETCH)
        self.note_compared(self.steps)
        longest = self._longest_stretch
        self._longest_stretch = 0
        return longest

    def is_check_due(self, now: float, loss: float | None = None) -> bool:
        """Return whether the rest after the last check is over, or the loss has just run away."""
        return self._rests.due(now, loss)

    def rest_after_check(self, now: float, cost: float) -> None:
        """Put off the next check by a multiple of `cost` seconds, or by less if the last attempt ended in a fault."""
        if self._seconds_to_last_fault is None:
            self._rests.checked(now, cost)
        else:
            self._rests.checked(now, cost, now, self._seconds_to_last_fault)
