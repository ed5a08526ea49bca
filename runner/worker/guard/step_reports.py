"""Gathers steps into a few `StepsEnded` a second, with the metrics at each point of the logging grid."""

from __future__ import annotations

import functools
import math
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

from macml.callbacks.events import Report, StepsEnded
from macml.runner.records.notices import tell

_SEND_SECONDS = 0.25
_MOST_POINTS = 1000
_MOST_VALUES_OF_A_METRIC = 1000


def scalars(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the numbers in Keras's logs, as floats.

    A metric with several values, such as an F1 score for each class, becomes `f1_score_0`, `f1_score_1` and so on.
    """
    import numpy as np  # A script may set numpy's environment variables, so it is not imported ahead of the script.

    found: dict[str, float] = {}
    for name, value in (logs or {}).items():
        if single := _single_numbers({name: value}):
            found |= single
            continue
        try:
            values = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        except (TypeError, ValueError):  # A callback may log anything.
            continue
        if values.dtype.kind not in "fiub":
            continue
        if values.size == 1:
            found[name] = float(values.item())
        elif values.size > _MOST_VALUES_OF_A_METRIC:
            _tell_of_too_many_values(name)
        else:
            for place in np.ndindex(values.shape):
                found["_".join(map(str, (name, *place)))] = float(values[place])
    return found


@functools.cache
def _tell_of_too_many_values(name: str) -> None:
    """Say, once for each metric, that it is too large to be recorded."""
    tell(f"The metric {name} is not recorded, because it has more than {_MOST_VALUES_OF_A_METRIC:,} values.")


def _single_numbers(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """Return those of the logs that are single numbers, as floats. The others are recorded once an epoch."""
    return {
        name: float(value)
        for name, value in (logs or {}).items()
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    }


class StepReports:
    """Reports the steps of one loop, several in one event."""

    def __init__(
        self,
        report: Report,
        fit: int,
        step: int,
        total_steps: int | None,
        at_points: Callable[[float], dict[str, float]],
    ) -> None:
        """`at_points(seconds_per_step)` gives further values for each point of the grid."""
        self._report = report
        self._fit = fit
        self._at_points = at_points
        self._stride = (
            100 if total_steps is None else 10 * max(1, math.ceil(total_steps / (10 * _MOST_POINTS)))
        )
        self._first = step
        self._step = step
        self._seconds = 0.0
        self._logs: Mapping[str, Any] = {}
        self._points: list[tuple[int, dict[str, float]]] = []
        self._sent_at = -math.inf
        self._all_watched = True

    @property
    def steps_to_next_point(self) -> int:
        """How many steps lie between the latest and the next point of the logging grid."""
        return self._stride - self._step % self._stride

    def add(self, count: int, seconds: float, logs: Mapping[str, Any], watched: bool = False) -> None:
        """Take `count` more steps with their time and logs, and send an event if the last was a while ago."""
        passes_a_point = count >= self.steps_to_next_point
        self._all_watched &= watched
        self._step += count
        self._seconds += seconds
        self._logs = logs
        if passes_a_point:
            pace = self._seconds / (self._step - self._first)
            self._points.append((self._step, _single_numbers(logs) | self._at_points(pace)))
        if time.monotonic() - self._sent_at >= _SEND_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Send the steps that have not been reported yet, if there are any."""
        if self._step == self._first:
            return
        self._report(
            StepsEnded(
                first=self._first,
                count=self._step - self._first,
                seconds=self._seconds,
                metrics=_single_numbers(self._logs),
                fit=self._fit,
                points=tuple(self._points),
                warm=math.isfinite(self._sent_at),  # The first event's time includes tracing.
                watched=self._all_watched,
            )
        )
        self._first = self._step
        self._seconds = 0.0
        self._points = []
        self._sent_at = time.monotonic()
        self._all_watched = True
