"""The guard at the step. Every loop hands it each step, whoever drives that loop.

Around a step it beats the pulse, takes the time and feeds the monitors. Between two steps it checks, saves and obeys
an order to stop. What must stay true: a checkpoint is reported as checked only if no work before it awaits a check.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from macml.callbacks.events import FitStarted, Notice
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.race import Race
from macml.runner.worker.guard.saving import CheckpointWriter
from macml.runner.worker.guard.step_reports import StepReports
from macml.runner.worker.link import Diverged, Stop
from macml.runner.worker.state.checkpoint import Checkpoint

Result = TypeVar("Result")


class EvalSteps:
    """Guards steps that are neither counted nor saved, such as those of an evaluation."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.seconds = 0.0
        """Of the last step, without its checks."""
        self._has_checked_in_evaluation = False
        self._was_watched = False

    def run_step(self, step: Callable[[], Result], activity: Activity, *, eager: bool = False) -> Result:
        """Run one step or one burst under the watchdog, time it, and return its result."""
        guard = self.guard
        checks = guard.checks
        guard.link.pulse.beat(activity)
        began = time.monotonic() - checks.seconds
        calls_before = checks.ledger.calls_seen
        try:
            with guard.backend.running_step():
                result = step()
        finally:
            self.seconds = time.monotonic() - checks.seconds - began
            guard.link.pulse.beat(Activity.USER_CODE)
        self._note_whether_seen(
            guard.backend.watches_ops if eager else checks.ledger.calls_seen > calls_before
        )
        return result

    def _note_whether_seen(self, was_seen: bool) -> None:
        """Record whether the checks heard of the last step, and report it if it ran on the GPU without them."""
        self._was_watched = was_seen or not self.guard.on_gpu
        if not self.guard.settings.fallback.parity:
            self.guard.report_unseen_work("fallback.parity is false", by_choice=True)
        elif not self._was_watched:
            self.guard.report_unseen_work("a step has run that no check saw")

    def eval_activity(self, batch: int) -> Activity:
        """Return what the pulse says during this batch of an evaluation.

        The pace of training says nothing of other batches, so each gets a first step's patience unless a limit is set.
        """
        has_a_limit = self.guard.settings.monitor.hang_seconds is not None
        return Activity.STEP if batch and has_a_limit else Activity.FIRST_STEP

    def after_eval_step(self) -> None:
        """Watch the memory, sample or check if that is due, and obey an order to stop."""
        guard = self.guard
        guard.backend.memory.on_test_batch_end(0)
        guard.checks.sample_after_step()
        if guard.link.told_to_stop:
            self.stop()
        if guard.checks.has_unchecked_work and guard.checks.is_check_due(None):
            guard.checks.verify()
            self._has_checked_in_evaluation = True

    def stop(self) -> None:
        """Leave the loop by raising `Stop`."""
        raise Stop


class Steps(EvalSteps):
    """Guards the counted steps of one fit call, prediction or hand-written loop.

    For each step, call `run_counted_step`, then `count_steps`, and then `maybe_check_and_save`.
    """

    def __init__(
        self,
        guard: Guard,
        started: FitStarted,
        *,
        capture: Callable[[], Checkpoint | None] = lambda: None,
        model: Any = None,
        trains: bool = True,
        nan_is_fatal: bool = False,
        rate: Callable[[], float] | None = None,
    ) -> None:
        """`capture` gives the state as it is, or None if it cannot be saved now. `rate` reads the learning rate."""
        super().__init__(guard)
        self.started = started
        self.step = started.first_step
        self._batch = 0
        self._model = model
        self._nan_is_fatal = nan_is_fatal
        self._has_told_of_overflow = False
        self._read_rate = rate
        self._reports = StepReports(
            guard.report, started.fit, self.step, started.total_steps, self._point_values
        )
        self._writer = CheckpointWriter(guard, started.fit, capture, model)
        self._pace = guard.backend.create_pace_monitor(started) if trains else None
        is_raced = trains and guard.is_checked and guard.assignment.race
        self._race = Race(guard, self.steps_left, started.fit, model) if is_raced else None
        self._owes_placement = trains and guard.on_gpu and model is not None
        self._announce()

    def _announce(self) -> None:
        """Tell the monitors and the supervisor that this loop begins."""
        guard = self.guard
        started = self.started
        # A second fit call is a sign of more to come, so its own end is not the run's.
        guard.follow_loop(self._reports.flush, (lambda: None) if started.fit else self.steps_left)
        guard.backend.memory.set_params({"steps": 1 << 62})
        guard.backend.memory.on_train_begin()
        if self._pace is not None:
            self._pace.set_params({"epochs": started.epochs, "steps": started.steps_per_epoch})
            self._pace.on_train_begin()
        guard.link.pulse.beat(Activity.USER_CODE, self.step)
        guard.report(started)

    @property
    def steps_to_next_point(self) -> int:
        """How many steps a burst may make before it would pass over a logged point or a sample."""
        sample = self.guard.checks.steps_to_next_sample if self.guard.is_checked else math.inf
        return int(min(self._reports.steps_to_next_point, sample))

    def steps_left(self) -> int | None:
        """Return how many steps this loop has yet to make, or None if its length is unknown."""
        total = self.started.total_steps
        return None if total is None else max(0, total - self.step)

    def begin_epoch(self, epoch: int, batch: int = 0) -> None:
        """Tell the monitors and the checks that an epoch begins, or goes on from this batch."""
        self._batch = batch
        self.guard.checks.begin_epoch(is_last=epoch + 1 >= self.started.epochs)
        if self._pace is not None:
            self._pace.on_epoch_begin(epoch)

    def end_epoch(self) -> None:
        """Report an epoch's last steps. Call it before the validation, which has its own pace."""
        self._reports.flush()
        if self._pace is not None:
            self._pace.on_epoch_end(0)

    def run_counted_step(
        self, step: Callable[[], Result], activity: Activity, *, eager: bool = False
    ) -> Result:
        """Run a step as `run_step` does, and let the pace monitor and the race time it."""
        if self._pace is not None:
            self._pace.on_train_batch_begin(self._batch)
        self.guard.checks.time_first_step(self._race is not None and self.step == self.started.first_step)
        checked_before = self.guard.checks.seconds
        try:
            return self.run_step(step, activity, eager=eager)
        finally:
            if self._pace is not None:
                self._pace.leave_out(self.guard.checks.seconds - checked_before)
            self.guard.checks.time_first_step(False)

    def count_steps(self, logs: Mapping[str, Any], steps: int = 1, batch: Any = None) -> None:
        """Count the steps just made, and show them to the reports, the monitors and the race.

        Raises `Diverged` if the loss is no longer a number and that is to end the attempt.
        """
        guard = self.guard
        self.step += steps
        self._batch += steps
        guard.link.pulse.beat(Activity.USER_CODE, self.step)
        self._reports.add(steps, self.seconds, logs, self._was_watched)
        guard.checks.schedule.count_steps(steps, self.started.total_steps)
        if self._pace is not None:
            self._pace.on_train_batch_end(self._batch - 1)
        loss = logs.get("loss")
        if self._nan_is_fatal and isinstance(loss, float) and not math.isfinite(loss):
            self._raise_if_diverged(loss)
        guard.backend.memory.on_train_batch_begin(self.step - steps)
        guard.backend.memory.on_train_batch_end(self.step - 1)
        if self._owes_placement:
            self._owes_placement = False
            if (placement := guard.backend.find_placement(self._model)) is not None:
                guard.report(placement)
        if self._race is not None and self._race.add_step_time(self.seconds, steps, batch):
            self._race = None

    def count_turn(self, seconds: float) -> None:
        """Count one turn of a hand-written loop as a step. The checks have heard of its graphs and ops already."""
        self.seconds = seconds
        self._note_whether_seen(self.guard.backend.watches_ops)
        self.count_steps({})

    def maybe_check_and_save(self, loss: float | None = None) -> None:
        """Sample, check and save if it is time for any of them, and obey an order to stop.

        Call it only where the state can be saved.
        """
        checks = self.guard.checks
        checks.sample_after_step(is_counted=True)
        if self.guard.link.told_to_stop:
            self.stop()
        if self.guard.settings.checkpoint.every_seconds is not None:
            if self._writer.is_due:
                self.check_and_save()
            elif checks.has_unchecked_work and checks.is_check_due(loss):
                checks.verify()
        # A checkpoint is of no use until a check has passed, so on the GPU the checks set the pace of both. Nothing can
        # be saved in mid-validation, so a check that was made there is followed by a checkpoint now.
        elif self._has_checked_in_evaluation or (
            checks.is_check_due(loss) if checks.has_unchecked_work else self._writer.is_due
        ):
            self.check_and_save()

    def check_and_save(self) -> None:
        """Check the work that awaits a check, and write a checkpoint."""
        self._reports.flush()
        self._has_checked_in_evaluation = False
        self._writer.save(self.step, is_checked=self.guard.checks.verify())

    def stop(self) -> None:
        """Check and save, and leave the loop by raising `Stop`."""
        self.check_and_save()
        raise Stop

    def finish(self) -> None:
        """End a loop that has made all its steps, with a last check and checkpoint. Raises if it has diverged."""
        if (
            self._nan_is_fatal
            and self._model is not None
            and not self.guard.backend.weights_are_finite(self._model)
        ):
            raise Diverged(f"the weights are NaN or infinite after step {self.step:,}")
        self.check_and_save()
        self.close()

    def close(self) -> None:
        """End the loop's reports, monitors and race, without saving."""
        self.guard.follow_loop(self._reports.flush)
        if self._race is not None:
            self._race.close()
        self.guard.backend.memory.on_train_end()
        if self._pace is not None:
            self._pace.on_train_end()

    def _raise_if_diverged(self, loss: float) -> None:
        """Raise `Diverged` for a loss that is not finite, unless it is an overflow that has left the weights sound."""
        is_sound = self.guard.backend.weights_are_finite(self._model)
        # Loss scaling skips the update after an overflow, and an infinite loss may leave finite gradients.
        if is_sound and (math.isinf(loss) or hasattr(self._model.optimizer, "inner_optimizer")):
            if not self._has_told_of_overflow:
                self._has_told_of_overflow = True
                self.guard.report(
                    Notice(f"The loss is {loss} at step {self.step:,}, but the weights are sound.")
                )
            return
        if is_sound:
            self.guard.checks.verify()
        raise Diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {self.step:,}")

    def _point_values(self, seconds_per_step: float) -> dict[str, float]:
        """Return the pace and the learning rate, which are logged beside the metrics at each point of a training."""
        if self._pace is None:
            return {}
        values = {"step_seconds": seconds_per_step}
        if self._read_rate is not None:
            values["learning_rate"] = self._read_rate()
        if self.started.batch_size and seconds_per_step:
            values["examples_per_second"] = self.started.batch_size / seconds_per_step
        return values


def choose_activity(index: int, first: int, steps: int | None, shapes_seen: bool) -> Activity:
    """Return what the pulse says during batch `index` of a pass that began at batch `first` and has `steps` in all.

    A pass may fill a buffer at its first batch and meet a new shape at its last. Unless an earlier pass has seen those
    shapes, both get a first step's patience.
    """
    at_an_edge = index == first or (steps is not None and index >= steps - 1)
    return Activity.FIRST_STEP if at_an_edge and not shapes_seen else Activity.STEP
