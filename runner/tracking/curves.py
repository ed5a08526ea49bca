"""Turns a run's events into the points of each curve.

MLflow cannot take a point back, and a fault may roll a run back. So each point is held until its step is
committed, and is dropped if a rollback passes it. The same events always give the same points, so replaying a
journal adds nothing twice.

MLflow's tables show a metric's last point, which must be the score of the exported weights. Where those may come from
an earlier epoch, the whole curve goes under a prefix. When the run ends, its plain name gets the curve as far as the
exported epoch.
"""

from __future__ import annotations

from typing import NamedTuple

from macml.callbacks import events as e
from macml.runner.policy.trust import Place
from macml.runner.records.story import Story
from macml.runner.tracking.epochs import Learning

WHOLE_CURVES = "all_epochs/"


class Point(NamedTuple):
    """One value of one metric, as MLflow takes it."""

    name: str
    value: float
    step: int
    time: float


class Curves:
    """Turns a run's events into points, and holds each back until no rollback can reach its step."""

    def __init__(self, numbers_every_fit: bool = False, keeps_best: bool = False) -> None:
        """Start with no points.

        A script may call fit again at any time. So with `numbers_every_fit` each call's curves are numbered,
        from 1, and those of the call that gives the run's metrics get the plain names too, once the run has
        finished. With `keeps_best`, the whole curves of the scores are named `all_epochs/loss` and so on.
        """
        self._keeps_best = keeps_best
        self._scores: set[str] = set()
        self._numbers_every_fit = numbers_every_fit
        self._released: list[Point] = []
        self._pending: dict[tuple[Place, str], Point] = {}
        self._last_step: dict[str, int] = {}
        self._last_value: dict[str, float] = {}
        self._last_fit: e.FitEnded | e.ModelScored | None = None
        self._story = Story()
        self._unverified: list[e.FitEnded | e.ModelScored] = []
        self._samples = 0
        self._on_gpu = 0.0
        self._memory_mb: float | None = None

    def add(self, event: e.Event) -> list[Point]:
        """Take the next event, and return the points that it makes final. The same events always give the same points."""
        self._story.add(event)
        trust = self._story.trust
        match event:
            case e.PlanApplied():
                self._on_gpu = float(event.device == "gpu")
            case e.FitStarted():
                self._unverified = [ended for ended in self._unverified if ended.fit < event.fit]
                start = event.fit, event.first_step
                self._pending = {key: point for key, point in self._pending.items() if key[0] <= start}
            case e.StepsEnded():
                self._scores.update(event.metrics)
                state = {"on_gpu": self._on_gpu} | ({"memory_mb": self._memory_mb} if self._memory_mb else {})
                for step, metrics in event.points:
                    self._hold(event.fit, step, metrics | state, event.time)
            case e.EpochEnded():
                self._scores.update(event.metrics)
                self._hold(event.fit, event.step, event.metrics | {"epoch": event.epoch + 1}, event.time)
            case e.Committed():
                return self._release((event.fit, event.step))
            case e.FitEnded() | e.ModelScored():
                self._last_fit = event
                self._unverified.append(event)
                is_final = trust.verified or trust.by_choice or not trust.on_gpu
                return self._release_fits() if is_final else []
            case e.RunEnded(status="finished"):
                return self._release_fits() + self._curves_of_the_run()
            case e.RunEnded(status="pruned" | "failed") if self._keeps_best:
                return self._under_plain_names(WHOLE_CURVES, list(self._released))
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
        points = []
        for one in ended:
            points += self._release((one.fit, one.step))
            if self._numbers_every_fit:  # A curve that is there already is left as it was trained.
                scores = {self._name(one.fit, name): value for name, value in one.metrics.items()}
                new = {name: value for name, value in scores.items() if name not in self._last_value}
                points += self._final_scores(new, one.step, one.time)
            elif not self._keeps_best:
                points += self._final_scores(one.metrics, one.step, one.time)
        return points

    def _curves_of_the_run(self) -> list[Point]:
        """Return the scored fit call's points under their plain names, each score's ending on the exported weights."""
        last = self._last_fit
        if last is None or not (self._numbers_every_fit or self._keeps_best):
            return []
        prefix = self._name(last.fit, "") or WHOLE_CURVES
        exported = Learning.of_fit(self._story, last.fit).exported
        ends = self._story.epoch_ends.get(last.fit, {})
        end = ends.get(exported - 1) if exported else None
        step = end.step if end else last.step

        def leads_to_the_export(point: Point) -> bool:
            """Return whether a point belongs on the plain curve. Weights of no epoch continue no curve."""
            score = last.metrics.get(point.name.removeprefix(prefix))
            if score is None:
                return True
            if end is None:
                return self._last_value[point.name] == score
            return point.step < step or (point.step, point.value) == (step, score)

        points = self._under_plain_names(prefix, list(filter(leads_to_the_export, self._released)))
        return points + self._final_scores(last.metrics, step, last.time)

    def _under_plain_names(self, prefix: str, points: list[Point]) -> list[Point]:
        """Return those of the points whose names have this prefix, without it, unless they were returned before."""
        own = [point for point in points if point.name.startswith(prefix)]
        renamed = [point._replace(name=point.name.removeprefix(prefix)) for point in own]
        return [point for point in renamed if self._record_if_new(point)]

    def _name(self, fit: int, metric: str) -> str:
        """Return the name in MLflow of a metric's whole curve, which may have a prefix such as `fit_2/`."""
        if fit or self._numbers_every_fit:
            return f"fit_{fit + 1}/{metric}"
        is_score = metric in self._scores and metric not in ("lr", "learning_rate")
        return WHOLE_CURVES + metric if self._keeps_best and is_score else metric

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
        if self._numbers_every_fit or self._keeps_best:
            self._released.append(point)
        return True

    def _final_scores(self, scores: dict[str, float], step: int, time: float) -> list[Point]:
        """Return a point at `step` for each score that differs from its curve's end, or just after a longer curve."""
        points = [
            Point(name, value, max(step, self._last_step.get(name, -1) + 1), time)
            for name, value in scores.items()
            if self._last_value.get(name) != value
        ]
        return [point for point in points if self._record_if_new(point)]

    def _system(self, event: e.Event, **values: float | None) -> list[Point]:
        """Return a `system/` point for each reading that is not None, numbered by the count of samples."""
        self._samples += 1
        return [
            Point(f"system/{name}", value, self._samples, event.time)
            for name, value in values.items()
            if value is not None
        ]
