"""Readings that the system may refuse. None is worth a run, so a failed one is only missing. No Keras here."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import psutil

_T = TypeVar("_T")


def reading(read: Callable[[], _T]) -> _T | None:
    """Return what `read` returns, or None if it raises any exception."""
    try:
        return read()
    # Not only psutil.Error: on macOS 27, `psutil.virtual_memory()` raises RuntimeError.
    except Exception:
        return None


_EVERY_SECONDS = 1.0


class MachineLoad:
    """Measures how much of the machine's CPU time other processes take."""

    def __init__(self) -> None:
        """Start with no reading, which counts as an idle machine."""
        self._share = 0.0
        self._next = 0.0
        self._last: tuple[float, float] | None = None

    def others(self, now: float) -> float:
        """Return the share of all CPU time that other processes took lately.

        It reads the system's counters once a second at most.
        """
        if now >= self._next:
            self._next = now + _EVERY_SECONDS
            if (times := reading(psutil.cpu_times)) is None:
                return self._share
            total = sum(times)
            foreign = total - times.idle - getattr(times, "iowait", 0.0) - time.process_time()
            if self._last is not None and total > self._last[0]:
                self._share = min(1.0, max(0.0, (foreign - self._last[1]) / (total - self._last[0])))
            self._last = (total, foreign)
        return self._share
