"""A run's events, folded into what happened. The summary, the terminal, MLflow and the report all read it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from macml.callbacks import events as e
from macml.callbacks.events import Fault, FaultKind
from macml.runner.policy import trust
from macml.runner.policy.diagnosis import was_the_users
from macml.runner.policy.pace import Pace
from macml.runner.policy.plan import Plan, name_of
from macml.runner.records import baseline_scores
from macml.runner.summary import AttemptRecord, FaultRecord, Summary

_TIMED_PARTS = ("step", "check", "gradients")


@dataclass
class AttemptStory:
    """What happened in one attempt."""

    device: str
    remedies: tuple[str, ...]
    restart: str | None
    started: float
    ended: float
    first_step: int
    last_step: int
    fit: e.FitStarted | None = None
    fit_ended: bool = False
    fault: Fault | None = None
    answer: e.PlanChanged | None = None
    pace: Pace = field(default_factory=Pace)
    steps_done: int = 0
    steps_kept: int = 0
    first_step_at: float | None = None
    kept_at: float | None = None
    kept_place: trust.Place | None = None
    is_over: bool = False

    @property
    def plan(self) -> Plan:
        """Return the plan as it was applied, which is less than was asked where there is no GPU."""
        return Plan(self.device, self.remedies)

    @property
    def remedy_names(self) -> list[str]:
        """Return the names of the remedies in force, and of the restart that began the attempt."""
        return list(dict.fromkeys(map(name_of, (*self.remedies, *filter(None, [self.restart])))))

    @property
    def was_the_users_fault(self) -> bool:
        """Return whether an error in the user's own code or data ended the attempt."""
        return self.fault is not None and self.fault.kind is FaultKind.USER_ERROR

    @property
    def steps_left(self) -> int | None:
        """Return how many steps the fit has yet to make, or None if its length is unknown."""
        total = self.fit.total_steps if self.fit else None
        return None if total is None else max(0, total - self.last_step)


class Story:
    """What has happened in a run so far, kept up to date by `add`."""

    def __init__(self, events: Iterable[e.Event] = ()) -> None:
        """Start an empty story, and add these events to it."""
        self.started: e.RunStarted | None = None
        self.ended: e.RunEnded | None = None
        self.tracked: e.Tracked | None = None
        self.applied: e.PlanApplied | None = None
        self.data: e.DataLoaded | None = None
        self.exported: e.ModelExported | None = None
        self.baselines: e.BaselinesScored | None = None
        self.placement: e.PlacementFound | None = None
        self.attempts: list[AttemptStory] = []
        self.metrics: dict[str, float] = {}
        self.variables: dict[str, float] = {}
        self.directions: dict[str, str] = {}
        self.exported_epoch: int | None = None
        """Of a script, the epoch that ended on the exported weights, counted from 0."""
        self.epochs = 0
        self.epoch_ends: dict[int, dict[int, e.EpochEnded]] = {}
        """How each epoch ended, by its fit call and its number, both counted from 0."""
        self.fits: dict[int, e.FitStarted] = {}
        """How each fit call began, at its earliest step."""
        self.scored_fit = 0
        """The fit call that `metrics` come from."""
        self.trust = trust.Trust()
        self.timings: dict[tuple[str, str], float] = {}
        for event in events:
            self.add(event)

    @property
    def status(self) -> str:
        """Return the status with which the run ended, or "running"."""
        return self.ended.status if self.ended else "running"

    @property
    def names_a_device(self) -> bool:
        """Return whether the run has really used a device.

        Until TensorFlow has been imported or a step made, the plan's device is only an intention.
        """
        has_looked = self.applied is not None and "tensorflow" in self.applied.versions
        return has_looked or any(attempt.fit or attempt.remedies for attempt in self.attempts)

    @property
    def resume_point(self) -> trust.Place:
        """Return the fit call and step from which the next attempt would go on."""
        return self.trust.start

    @property
    def cpu_seconds_per_step(self) -> float | None:
        """Return the best available timing of a step on the CPU, or None if there is none."""
        return next(
            (self.timings["cpu", part] for part in _TIMED_PARTS if ("cpu", part) in self.timings), None
        )

    def add(self, event: e.Event) -> None:
        """Update the story with the next event."""
        self.trust = trust.after(self.trust, event)
        match event:
            case e.RunStarted():
                self.started = self.started or event
                self.ended = None
                self.baselines = None
                for attempt in self.attempts[-1:]:
                    attempt.is_over = True
            case e.RunEnded():
                self.ended = event
            case e.Tracked():
                self.tracked = event
            case e.DataLoaded():
                self.data = event
            case e.ModelExported():
                self.exported = event
            case e.BaselinesScored():
                self.baselines = event
            case e.VariablesRead():
                self.variables = event.values
                self.metrics = event.scores | self.metrics
            case e.MetricsDescribed():
                self.directions = self.directions | event.directions
            case e.ModelScored():
                self.metrics = dict(event.metrics)
                self.scored_fit = event.fit
                self.exported_epoch = event.epoch
            case e.PlacementFound():
                self.placement = event
            case e.DeviceTimed():
                self.timings[event.device, event.part] = event.seconds
            case e.AttemptStarted():
                step = self.resume_point[1]
                self.attempts.append(
                    AttemptStory(
                        event.device, event.remedies, event.restart, event.time, event.time, step, step
                    )
                )
            case _ if self.attempts:
                self._add_to_attempt(event, self.attempts[-1])

    @property
    def uses_torch(self) -> bool:
        """Whether the run's Keras computes with PyTorch."""
        return self.applied is not None and "torch" in self.applied.versions

    def _add_to_attempt(self, event: e.Event, attempt: AttemptStory) -> None:
        """Update the current attempt's steps, metrics, checkpoints or fault with an event."""
        # A later command, such as a resume with nothing to do, adds no time to it. Choosing its remedy does.
        if not attempt.is_over or isinstance(event, e.PlanChanged):
            attempt.ended = event.time
        match event:
            case e.PlanApplied():
                self.applied = event
                attempt.device = event.device
                attempt.remedies = event.remedies
            case e.FitStarted():
                attempt.fit = event
                attempt.fit_ended = False
                attempt.first_step = attempt.last_step = event.first_step
                attempt.pace = Pace()
                if event.first_step <= self.fits.get(event.fit, event).first_step:
                    self.fits[event.fit] = event
            case e.StepsEnded():
                attempt.last_step = event.first + event.count
                attempt.steps_done += event.count
                attempt.first_step_at = attempt.first_step_at or event.time
                if event.warm:
                    attempt.pace.add(event.seconds, event.count)
            case e.EpochEnded():
                self._note_epoch(event)
                self.metrics = dict(event.metrics)
                self.epochs = event.epoch + 1
                attempt.fit_ended = False
                self.scored_fit = event.fit
            case e.FitEnded():
                self.metrics = dict(event.metrics)
                attempt.fit_ended = True
                self.scored_fit = event.fit
            case e.CheckpointSaved() if self.resume_point == (event.fit, event.step):
                attempt.steps_kept = attempt.steps_done
                attempt.kept_at = event.time
                attempt.kept_place = self.resume_point
            case e.AttemptEnded():
                attempt.last_step = max(attempt.last_step, event.last_step)
                attempt.fault = event.fault
                attempt.is_over = True
                if event.fault is not None and event.fault.kind is FaultKind.USER_ERROR:
                    self._blame_the_user(event.fault)
            case e.PlanChanged():
                attempt.answer = event
                if attempt.kept_place and (event.fit, event.from_step) < attempt.kept_place:
                    attempt.kept_at = None

    def _note_epoch(self, event: e.EpochEnded) -> None:
        """Keep an epoch's metrics, and forget those of later epochs, which a restart has taken back."""
        while self.epoch_ends and next(reversed(self.epoch_ends)) > event.fit:
            self.epoch_ends.popitem()
        ends = self.epoch_ends.setdefault(event.fit, {})
        while ends and next(reversed(ends)) >= event.epoch:
            ends.popitem()
        ends[event.epoch] = event

    def _history(self) -> dict[str, list[float]]:
        """Return each metric after every epoch of the latest fit call."""
        ends = next(reversed(self.epoch_ends.values()), {})
        epochs = [end.metrics for end in ends.values()]
        names = dict.fromkeys(name for metrics in epochs for name in metrics)
        return {name: [metrics.get(name, math.nan) for metrics in epochs] for name in names}

    @property
    def cpu_failed_the_same_way(self) -> bool:
        """Return whether the attempt before the last turned out to have failed by the user's error too."""
        return any(attempt.was_the_users_fault for attempt in self._earlier_attempts()[:1])

    def _earlier_attempts(self) -> list[AttemptStory]:
        """Return the attempts before the last, the latest first.

        One that could not move to MLX is left out, since it says nothing of the fault that sent it there.
        """
        earlier = reversed(self.attempts[:-1])
        return [one for one in earlier if not (one.fault and one.fault.kind is FaultKind.UNPORTABLE)]

    def _blame_the_user(self, on_cpu: Fault) -> None:
        """Mark the same faults in the attempts just before as the user's error, now that the CPU has failed
        the same way.
        """
        for attempt in self._earlier_attempts():
            fault = attempt.fault
            if fault is None or not was_the_users(fault, on_cpu):
                return
            attempt.fault = replace(fault, kind=FaultKind.USER_ERROR)

    def seconds_lost(self, index: int) -> float:
        """Return the time that an attempt's fault cost: from its last work that was kept to the first step of
        the next.
        """
        attempt = self.attempts[index]
        if attempt.answer is None or index + 1 == len(self.attempts):
            return 0.0
        following = self.attempts[index + 1]
        since = attempt.kept_at or attempt.first_step_at or attempt.ended
        return max(0.0, (following.first_step_at or following.ended) - since)

    def summary(self, folder: str) -> Summary:
        """Return the run's `Summary` as it stands now."""
        return Summary(
            status=self.status,
            exit_status=self.ended.exit_status if self.ended else 0,
            steps=self.attempts[-1].last_step if self.attempts else 0,
            metrics=self.metrics,
            mlflow_run_id=self.tracked.run_id if self.tracked else None,
            seconds_lost=round(sum(map(self.seconds_lost, range(len(self.attempts)))), 1),
            attempts=[_attempt_record(attempt) for attempt in self.attempts],
            cause=self.ended.cause if self.ended else "",
            folder=folder,
            baselines=baseline_scores.record(self.baselines) if self.baselines else None,
            verified=self.status == "finished" and self.trust.verified,
            not_checked=list(self.trust.doubts) if self.status == "finished" else [],
            longest_stretch=self.trust.longest_stretch,
            epochs=self.epochs,
            variables=self.variables,
            history=self._history(),
            directions=self.directions,
            diverged=self.status == "failed"
            and any(a.fault and a.fault.diverged for a in self.attempts[-1:]),
        )


def _attempt_record(attempt: AttemptStory) -> AttemptRecord:
    """Return an attempt as `summary.json` stores it."""
    return {
        "device": attempt.device,
        "engine": attempt.plan.engine,
        "remedies": attempt.remedy_names,
        "start_with": list(attempt.remedies),
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
        "fault": None if attempt.fault is None else _fault_record(attempt.fault),
    }


def _fault_record(fault: Fault) -> FaultRecord:
    """Return a fault as `summary.json` stores it."""
    return {
        "kind": fault.kind.value,
        "evidence": fault.evidence,
        "op": fault.op,
        "step": fault.step,
        "layers": list(fault.layers),
    }
