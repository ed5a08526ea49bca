"""`Steps`: the one guard at the step. Every loop hands it each step, whoever drives that loop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import keras

from macml.callbacks import StepTimeMonitor
from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.callbacks.events import CheckpointSaved, FitStarted, Notice
from macml.callbacks.placement import placement_of
from macml.runner.records.protocol import Activity
from macml.runner.worker.errors import Diverged
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.race import Race
from macml.runner.worker.guard.step_reports import StepReports
from macml.runner.worker.link import Stop
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint, Interval
from macml.runner.worker.state.training_state import weights_are_finite

Result = TypeVar("Result")


class EvalSteps:
    """Steps that are neither counted nor saved, such as those of an evaluation."""

    def __init__(self, guard: Guard) -> None:
        self.guard, self._pulse = guard, guard.link.pulse
        self._checked_in_eval = self._watched = False
        self.seconds = 0.0
        """Of the last step, without its checks."""

    def compute(self, step: Callable[[], Result], activity: Activity, *, eager: bool = False) -> Result:
        """Run one step, or one burst, under the pulse."""
        guard, checks = self.guard, self.guard.checks
        self._pulse.beat(activity)
        began, calls = time.monotonic() - checks.seconds, checks.calls_seen
        try:
            with guard.graphs.step():
                result = step()
        finally:
            self.seconds = time.monotonic() - checks.seconds - began
            self._pulse.beat(Activity.USER_CODE)
        self._note_watching(checks.ops.is_listening if eager else checks.calls_seen > calls)
        return result

    def _note_watching(self, was_seen: bool) -> None:
        self._watched = was_seen or not self.guard.on_gpu
        if not self.guard.settings.fallback.parity:
            self.guard.ran_unseen("fallback.parity is false", by_choice=True)
        elif not self._watched:
            self.guard.ran_unseen("a step has run that no check saw")

    def eval_activity(self, batch: int) -> Activity:
        """The pace of training says nothing of other batches, so each gets a first step's patience."""
        return (
            Activity.STEP
            if batch and self.guard.settings.monitor.hang_seconds is not None
            else Activity.FIRST_STEP
        )

    def after_eval_step(self) -> None:
        """What follows a step that is not counted."""
        guard = self.guard
        guard.memory.on_test_batch_end(0)
        guard.checks.after_step()
        if guard.link.told_to_stop:
            self.stop()
        if guard.checks.are_awaited and guard.checks.are_due(None):
            guard.checks.verify()
            self._checked_in_eval = True

    def stop(self) -> None:
        raise Stop


class Steps(EvalSteps):
    """The counted steps of one fit call, prediction or hand-written loop."""

    def __init__(
        self,
        guard: Guard,
        started: FitStarted,
        *,
        capture: Callable[[], Checkpoint | None] = lambda: None,
        model: keras.Model | None = None,
        trains: bool = True,
        nan_is_fatal: bool = False,
        rate: Callable[[], float] | None = None,
    ) -> None:
        """`capture` gives the state as it is, or None if it cannot be saved now."""
        super().__init__(guard)
        self.started, self.step = started, started.first_step
        self._capture, self._model, self._nan_is_fatal, self._rate = capture, model, nan_is_fatal, rate
        self._reports = StepReports(
            guard.report, started.fit, self.step, started.total_steps, self._point_values
        )
        self._pace = (
            StepTimeMonitor(report=guard.report, varying_shapes=started.varying_shapes) if trains else None
        )
        self._race = (
            Race(guard, self.steps_left, started.fit, model)
            if trains and guard.is_checked and guard.assignment.race
            else None
        )
        self._batch = 0
        self._said_not_finite = False
        self._is_unplaced = trains and guard.on_gpu and model is not None
        weights = model.trainable_weights if trains and model is not None and model.built else ()
        size = 12 * sum(math.prod(weight.shape) for weight in weights)
        self._every_seconds = guard.settings.checkpoint.every_seconds
        # A script's restart costs its whole start and a replay already, so it should lose few steps as well.
        often = guard.assignment.job.kind.owns_its_process
        self._interval = Interval(
            self._every_seconds, guard.assignment.after_fault, size, time.monotonic(), often
        )
        self._announce()

    def _announce(self) -> None:
        guard, started = self.guard, self.started
        # A second fit call is a sign of more to come, so its own end is not the run's.
        guard.follow(self._reports.flush, (lambda: None) if started.fit else self.steps_left)
        guard.memory.set_params({"steps": 1 << 62})
        guard.memory.on_train_begin()
        if self._pace is not None:
            self._pace.set_params({"epochs": started.epochs, "steps": started.steps_per_epoch})
            self._pace.on_train_begin()
        self._pulse.beat(Activity.USER_CODE, self.step)
        guard.report(started)

    @property
    def steps_to_next_point(self) -> int:
        sample = self.guard.checks.steps_to_next_sample if self.guard.is_checked else math.inf
        return int(min(self._reports.steps_to_next_point, sample))

    def steps_left(self) -> int | None:
        total = self.started.total_steps
        return None if total is None else max(0, total - self.step)

    def begin_epoch(self, epoch: int, batch: int = 0) -> None:
        self._batch = batch
        if self._pace is not None:
            self._pace.on_epoch_begin(epoch)

    def end_epoch(self) -> None:
        """Before any validation, which has its own pace."""
        self._reports.flush()
        if self._pace is not None:
            self._pace.on_epoch_end(0)

    def take(self, step: Callable[[], Result], activity: Activity, *, eager: bool = False) -> Result:
        """`compute` for a step that counts. Call `count` next, and then `between`."""
        if self._pace is not None:
            self._pace.on_train_batch_begin(self._batch)
        self.guard.checks.expect(races=self._race is not None and self.step == self.started.first_step)
        try:
            return self.compute(step, activity, eager=eager)
        finally:
            self.guard.checks.expect(races=False)

    def count(self, logs: Mapping[str, Any], steps: int = 1, batch: Any = None) -> None:
        guard = self.guard
        self.step, self._batch = self.step + steps, self._batch + steps
        self._pulse.beat(Activity.USER_CODE, self.step)
        self._reports.add(steps, self.seconds, logs, self._watched)
        guard.checks.stepped(steps, self.started.total_steps)
        if self._pace is not None:
            self._pace.on_train_batch_end(self._batch - 1)
        if self._nan_is_fatal and isinstance(loss := logs.get("loss"), float) and not math.isfinite(loss):
            self._judge_loss(loss)
        guard.memory.on_train_batch_begin(self.step - steps)
        guard.memory.on_train_batch_end(self.step - 1)
        if self._is_unplaced:
            self._report_placement()
        if self._race is not None and self._race.saw_step(self.seconds, steps, batch):
            self._race = None

    def count_turn(self, seconds: float) -> None:
        """One turn of a hand-written loop, whose graphs and ops the checks have heard of by themselves."""
        self.seconds = seconds
        self._note_watching(self.guard.checks.ops.is_listening)
        self.count({})

    def between(self, loss: float | None = None) -> None:
        """Where the state can be saved: check and save if it is time, and leave if told to."""
        checks = self.guard.checks
        checks.after_step(counts=True)
        if self.guard.link.told_to_stop:
            self.stop()
        save_is_due = time.monotonic() >= self._interval.due_at
        # A checkpoint is of no use until a check has passed, so on the GPU the checks set the pace of both.
        if self._checked_in_eval and self._every_seconds is None:
            self.settle()  # Nothing can be saved in mid-validation, and the next check is a whole rest away.
        elif not checks.are_awaited or (save_is_due and self._every_seconds is not None):
            if save_is_due:
                self.settle()
        elif checks.are_due(loss):
            (self.settle if self._every_seconds is None else checks.verify)()

    def settle(self) -> None:
        """Check what awaits a check, and save."""
        self._reports.flush()
        self._checked_in_eval = False
        trusted, began = self.guard.checks.verify(), time.monotonic()
        # A model that has made no step, or has diverged, is no place to go on from.
        state = self._capture() if self.step or self._model is None else None
        if (
            state is not None
            and self._model is not None
            and not weights_are_finite(self._model, state.arrays)
        ):
            state = None
        if state is not None and state.record:
            checkpoint.save(state, self.guard.folder, self.started.fit, self.step)
        self._interval.saved(time.monotonic(), time.monotonic() - began)
        if state is not None:
            self.guard.report(CheckpointSaved(self.step, time.monotonic() - began, trusted, self.started.fit))

    def stop(self) -> None:
        self.settle()
        raise Stop

    def finish(self) -> None:
        if self._nan_is_fatal and self._model is not None and not weights_are_finite(self._model):
            raise Diverged(f"the weights are NaN or infinite after step {self.step:,}")
        self.settle()
        self.close()

    def close(self) -> None:
        self.guard.follow(self._reports.flush)
        if self._race is not None:
            self._race.close()
        self.guard.memory.on_train_end()
        if self._pace is not None:
            self._pace.on_train_end()

    def _judge_loss(self, loss: float) -> None:
        assert self._model is not None
        is_sound = weights_are_finite(self._model)
        # Loss scaling skips the update after an overflow, and an infinite loss may leave finite gradients.
        if is_sound and (math.isinf(loss) or hasattr(self._model.optimizer, "inner_optimizer")):
            if not self._said_not_finite:
                self._said_not_finite = True
                self.guard.report(
                    Notice(f"The loss is {loss} at step {self.step:,}, but the weights are sound.")
                )
            return
        if is_sound:
            self.guard.checks.verify()
        raise Diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {self.step:,}")

    def _report_placement(self) -> None:
        self._is_unplaced = False
        with contextlib.suppress(Exception):  # This leans on TensorFlow's internals, and is not worth a run.
            if (call := self.guard.checks.latest) is not None and isinstance(call.engine, GraphEngine):
                self.guard.report(placement_of(self._model, call.engine.function.graph))

    def _point_values(self, seconds_per_step: float) -> dict[str, float]:
        values = {"step_seconds": seconds_per_step} | ({"learning_rate": self._rate()} if self._rate else {})
        if self.started.batch_size and seconds_per_step:
            values["examples_per_second"] = self.started.batch_size / seconds_per_step
        return values if self._pace is not None else {}


def activity_of(index: int, first: int, steps: int | None, shapes_seen: bool) -> Activity:
    """A pass may fill a buffer at its first batch and meet a new shape at its last, unless it has been made."""
    at_an_edge = index == first or (steps is not None and index >= steps - 1)
    return Activity.FIRST_STEP if at_an_edge and not shapes_seen else Activity.STEP
