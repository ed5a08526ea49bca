"""Gathers steps into a few `StepsEnded` a second, with the metrics at each point of the logging grid."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

from macml.callbacks.events import Report, StepsEnded

_SEND_SECONDS = 0.25
_MOST_POINTS = 1000


def scalars(logs: Mapping[str, Any] | None) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in (logs or {}).items()
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    }


class StepReports:
    def __init__(
        self,
        report: Report,
        fit: int,
        step: int,
        total_steps: int | None,
        at_points: Callable[[float], dict[str, float]],
    ) -> None:
        """`at_points(seconds_per_step)` gives further values for each point of the grid."""
        self._report, self._fit, self._at_points = report, fit, at_points
        self._stride = 100 if total_steps is None else 10 * max(1, -(-total_steps // (10 * _MOST_POINTS)))
        self._first = self._step = step
        self._seconds = 0.0
        self._logs: Mapping[str, Any] = {}
        self._points: list[tuple[int, dict[str, float]]] = []
        self._sent_at = float("-inf")
        self._warm, self._watched = False, True

    @property
    def steps_to_next_point(self) -> int:
        return self._stride - self._step % self._stride

    def add(self, count: int, seconds: float, logs: Mapping[str, Any], watched: bool = False) -> None:
        self._watched &= watched
        before, self._step = self._step, self._step + count
        self._seconds += seconds
        self._logs = logs
        if self._step // self._stride > before // self._stride:
            pace = self._seconds / (self._step - self._first)
            self._points.append((self._step, scalars(logs) | self._at_points(pace)))
        if time.monotonic() - self._sent_at >= _SEND_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._step > self._first:
            count, points = self._step - self._first, tuple(self._points)
            self._report(
                StepsEnded(
                    self._first,
                    count,
                    self._seconds,
                    scalars(self._logs),
                    self._fit,
                    points,
                    self._warm,
                    self._watched,
                )
            )
            self._first, self._seconds, self._points = self._step, 0.0, []
            self._sent_at, self._warm, self._watched = time.monotonic(), True, True
