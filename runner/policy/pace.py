"""The one measure of speed behind the race, `recycle` and every undone move."""

from __future__ import annotations

import statistics
from collections import deque

LONG_RUN_SECONDS = 60.0
"""A shorter run is not worth a race."""
WORTH_MOVING = 1.5
BEYOND_DOUBT = 5.0
"""No noise in timing explains such a ratio."""
NOISE = 1.15
"""Paces closer than this ratio count as equal."""


class Pace:
    """The median seconds a step, over the latest stretches of warm steps."""

    def __init__(self) -> None:
        """Start with no timings."""
        self._recent: deque[float] = deque(maxlen=101)
        self._seconds = 0.0

    def add(self, seconds: float, steps: int = 1) -> None:
        """Record that a stretch of `steps` warm steps took `seconds`."""
        self._recent.append(seconds / steps)
        self._seconds += seconds

    @property
    def seconds_per_step(self) -> float | None:
        """Return the median time of a step over the latest stretches, or None before the first."""
        return statistics.median(self._recent) if self._recent else None

    def is_settled(self, after_seconds: float) -> bool:
        """Return whether there is enough timing to act on: `after_seconds` of it in three samples, or five
        times that in fewer.
        """
        return self._seconds >= (after_seconds if len(self._recent) >= 3 else 5 * after_seconds)


def duration(seconds: float) -> str:
    """Format seconds for people, in ms, s, min or h."""
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    if seconds >= 10:
        return f"{seconds:.0f} s"
    return f"{seconds:.2g} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"
