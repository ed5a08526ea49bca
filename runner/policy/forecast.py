"""How long the rest of a sweep will take, going by what it has done."""

from __future__ import annotations

from dataclasses import dataclass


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
