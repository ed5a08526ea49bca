"""Turns a run's events into the points of each curve.

MLflow cannot take a point back, and a fault may roll a run back. So each point is held until its step is
committed, and is dropped if a rollback passes it. The same events always give the same points, so replaying a
journal adds nothing twice.
"""

from __future__ import annotations

from typing import NamedTuple

from macml.callbacks import events as e
from macml.runner.policy.trust import Place, Trust, after


class Point(NamedTuple):
    """One value of one metric, as MLflow takes it."""

    name: str
    value: float
    step: int
    time: float


class Curves:
    """Turns a run's events into points, and holds each back until no rollback can reach its step."""

    def __init__(self, numbers_every_fit: bool = False) -> None:
        """Start with no points.

        A script may call fit again at any time. So with `numbers_every_fit` each call's curves are numbered,
        from 1, and those of the call that gives the run's metrics get the plain names too, once the run has
        finished.
        """
        self._numbers_every_fit = numbers_every_fit
        self._released: list[Point] = []
        self._pending: dict[tuple[Place, str], Point] = {}
        self._last_step: dict[str, int] = {}
        self._last_value: dict[str, float] = {}
        self._last_fit: e.FitEnded | e.ModelScored | None = None
        self._trust = Trust()
        self._unverified: list[e.FitEnded | e.ModelScored] = []
        self._samples = 0
        self._on_gpu = 0.0
        self._memory_mb: float | None = None

    def add(self, event: e.Event) -> list[Point]:
        """Take the next event, and return the points that it makes final. The same events always give the same points."""
        self._trust = after(self._trust, event)
        match event:
            case e.PlanApplied():
                self._on_gpu = float(event.device == "gpu")
            case e.FitStarted():
                self._unverified = [ended for ended in self._unverified if ended.fit < event.fit]
                start = event.fit, event.first_step
                self._pending = {key: point for key, point in self._pending.items() if key[0] <= start}
            case e.StepsEnded():
                state = {"on_gpu": self._on_gpu} | ({"memory_mb": self._memory_mb} if self._memory_mb else {})
                for step, metrics in event.points:
                    self._hold(event.fit, step, metrics | state, event.time)
            case e.EpochEnded():
                self._hold(event.fit, event.step, event.metrics | {"epoch": event.epoch + 1}, event.time)
            case e.Committed():
                return self._release((event.fit, event.step))
            case e.FitEnded() | e.ModelScored():
                self._last_fit = event
                self._unverified.append(event)
                is_final = self._trust.verified or self._trust.by_choice or not self._trust.on_gpu
                return self._release_fits() if is_final else []
            case e.RunEnded(status="finished"):
                return self._release_fits() + self._curves_of_the_run()
            case e.BaselinesScored():
                scores = {f"{kind}_{event.metric}": each["score"] for kind, each in event.baselines.items()}
                return [Point(name, value, event.step, event.time) for name, value in scores.items()]
            case e.VariablesRead():
                fitted = self._last_fit.metrics if self._last_fit else {}
                return [
                    Point(name, value, 0, event.time)
                    for name, value in event.scores.items()
                    if name not in fitted
                ]
            case e.SystemSampled():
                self._memory_mb = event.memory_mb
                return self._system(
                    event,
                    worker_memory_megabytes=event.memory_mb,
                    cpu_utilization_percentage=event.cpu_percent,
                    system_memory_usage_percentage=event.system_memory_percent,
                )
            case e.DeviceMemorySampled():
                return self._system(event, gpu_memory_megabytes=event.megabytes)
        return []

    def uncommitted(self) -> list[Point]:
        """Return the points that are still held back."""
        return list(self._pending.values())

    def _release_fits(self) -> list[Point]:
        """Return the held points and the final scores of every fit call that has ended and was waiting for a check."""
        ended = self._unverified
        self._unverified = []
        return [
            point for one in ended for point in self._release((one.fit, one.step)) + self._final_scores(one)
        ]

    def _curves_of_the_run(self) -> list[Point]:
        """Return the last fit call's points once more, under their plain names without its number."""
        if self._last_fit is None:
            return []
        prefix = self._name(self._last_fit.fit, "")
        own = [point for point in self._released if point.name.startswith(prefix)]
        renamed = [point._replace(name=point.name.removeprefix(prefix)) for point in own]
        return [point for point in renamed if self._record_if_new(point)]

    def _name(self, fit: int, metric: str) -> str:
        """Return a metric's name in MLflow, with a prefix such as `fit_2/` where fit calls are numbered."""
        return f"fit_{fit + 1}/{metric}" if fit or self._numbers_every_fit else metric

    def _hold(self, fit: int, step: int, metrics: dict[str, float], time: float) -> None:
        """Hold a step's metrics back until it is committed.

        A new value replaces the one held, as when a refuted validation is made again. The same value keeps
        its first time, since MLflow takes a point with another time for another point.
        """
        for name, value in metrics.items():
            key = (fit, step), name
            if key not in self._pending or self._pending[key].value != value:
                self._pending[key] = Point(self._name(fit, name), value, step, time)

    def _release(self, place: tuple[int, int]) -> list[Point]:
        """Remove and return the held points up to this fit call and step, apart from those that were returned before."""
        ready = [self._pending.pop(key) for key in list(self._pending) if key[0] <= place]
        return [point for point in ready if self._record_if_new(point)]

    def _record_if_new(self, point: Point) -> bool:
        """Return whether a point lies past the last of its curve, and if so record it as the last."""
        if point.step <= self._last_step.get(point.name, -1):
            return False
        self._last_step[point.name] = point.step
        self._last_value[point.name] = point.value
        if self._numbers_every_fit:
            self._released.append(point)
        return True

    def _final_scores(self, event: e.FitEnded | e.ModelScored) -> list[Point]:
        """Return points for a fit's final metrics that differ from its curves' ends.

        MLflow shows a metric's last point, so these go one step further.
        """
        points = []
        for metric, value in event.metrics.items():
            name = self._name(event.fit, metric)
            if self._last_value.get(name) != value:
                step = max(event.step, self._last_step.get(name, -1) + 1)
                points.append(Point(name, value, step, event.time))
        return [point for point in points if self._record_if_new(point)]

    def _system(self, event: e.Event, **values: float | None) -> list[Point]:
        """Return a `system/` point for each reading that is not None, numbered by the count of samples."""
        self._samples += 1
        return [
            Point(f"system/{name}", value, self._samples, event.time)
            for name, value in values.items()
            if value is not None
        ]
