"""`guarded_fit`: the one path into Keras's training loop.

Each epoch is its own call of `fit`, and validation a call of `evaluate`. That lets an epoch start at any batch,
while the user's callbacks still see a single training. On the CPU, bursts take their place where they suit.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from macml.callbacks import keras_compat
from macml.callbacks.events import CheckpointSaved, EpochEnded, FitStarted, Notice
from macml.callbacks.patching import patched
from macml.runner.data.batching.batches import Batches, RanOut, own_errors
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard import Guard
from macml.runner.worker.link import Stop
from macml.runner.worker.loop.evaluation import Evaluation
from macml.runner.worker.loop.learning_rate import LearningRate
from macml.runner.worker.loop.relay import Logs, TrainingRelay, activity_of, acts_on_batches, alone
from macml.runner.worker.loop.scrutiny import Scrutiny, random_augmentation
from macml.runner.worker.loop.step_reports import StepReports, scalars
from macml.runner.worker.state import checkpoint, training_state
from macml.runner.worker.state.callback_state import CallbackState, continue_csv_logs
from macml.runner.worker.tuning import bursts

# Taken before `macml-run` can replace it.
_keras_fit = keras.Model.fit


@dataclass(frozen=True)
class FitCall:
    train: Batches
    epochs: int
    fingerprint: str
    """Of the data. A checkpoint with another is refused."""
    validation: Batches | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    index: int = 0
    initial_epoch: int = 0
    validates_after: Callable[[int], bool] = lambda epoch: True
    verbose: int = 0
    nan_is_fatal_on_cpu: bool = True
    nan_is_fatal_on_gpu: bool = True
    allows_bursts: bool = False
    may_run_out: bool = False
    """As in Keras, a generator that ends early ends the training, with a warning."""


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0
    step: int = 0
    logs: dict[str, float] = field(default_factory=dict)
    """The latest: this epoch's running metrics or, between epochs, the last one's."""
    trained: bool = False
    """This epoch lacks only its validation."""
    stopped: bool = False
    """A callback has ended the training."""


def guarded_fit(
    guard: Guard, model: keras.Model, call: FitCall, also: Sequence[keras.callbacks.Callback] = ()
) -> Position:
    """`also` are callbacks of our own, which come before the user's."""
    return _Fit(guard, model, call, also).run()


class _Fit:
    def __init__(
        self, guard: Guard, model: keras.Model, call: FitCall, also: Sequence[keras.callbacks.Callback]
    ) -> None:
        self._guard, self._model, self._call, self._also = guard, model, call, also
        self._pulse = guard.link.pulse
        self._unfit = guard.adopt(model, training=True)
        self._stride = keras_compat.steps_per_execution(model)
        self._stored = checkpoint.load_latest(guard.folder, call.index, guard.report)
        self._at = Position(epoch=call.initial_epoch)
        if self._stored is not None:
            self._take_up(self._stored)
        steps, at = call.train.steps, self._at
        self._total = None if steps is None else at.step + max(0, (call.epochs - at.epoch) * steps - at.batch)
        nan_is_fatal = call.nan_is_fatal_on_gpu if guard.on_gpu else call.nan_is_fatal_on_cpu
        self._scrutiny = Scrutiny(guard, model, call.train, self._steps_left, nan_is_fatal, call.index)
        self._reports = StepReports(guard.report, call.index, at.step, self._total, self._point_values)
        self._callbacks = keras.callbacks.CallbackList(
            [*self._scrutiny.monitors, *also, *call.callbacks],
            add_history=True,
            add_progbar=call.verbose != 0,
            model=model,
            verbose=call.verbose,
            epochs=call.epochs,
            steps=steps,
        )
        others_listen = call.verbose != 0 or any(map(acts_on_batches, call.callbacks))
        # The list converts the logs again at every call, which takes longer than all our monitors.
        self._batch_listeners: list[Any] = [self._callbacks] if others_listen else self._scrutiny.monitors
        self._rate = LearningRate(model, changed_by_callbacks=others_listen)
        self._first_batch = self._whole_epochs = 0
        self._step_began = 0.0
        self._in_bursts = call.allows_bursts and not guard.on_gpu and bursts.suits(model, call.callbacks)
        self._validation = (
            Evaluation(guard, model, call.validation, self._in_bursts) if call.validation else None
        )

    @functools.cached_property
    def _bursts(self) -> bursts.Bursts | None:
        return bursts.bursts_of(self._model, self._call.train, training=True) if self._in_bursts else None

    def _take_up(self, stored: checkpoint.Checkpoint) -> None:
        train = self._call.train
        if stored.record["fingerprint"] != self._call.fingerprint:
            raise training_state.Mismatch(
                "The data has changed since the checkpoint, so the run cannot go on from it. "
                "Put the data back as it was, or start a new run."
            )
        training_state.create_variables(self._model, train.dataset(0).element_spec)
        training_state.restore(self._model, stored.arrays)
        self._at = Position(**stored.record["position"])
        if not train.exact and self._at.epoch < self._call.epochs:
            self._guard.report(
                Notice("This data source goes on by skipping the batches done, which may not be exact.")
            )
        continue_csv_logs(self._call.callbacks, self._at.epoch)

    def run(self) -> Position:
        call, at, model = self._call, self._at, self._model
        self._pulse.beat(Activity.USER_CODE, at.step)
        self._announce()
        model.stop_training = False
        self._callbacks.on_train_begin()
        self._callback_state = CallbackState([*self._also, *call.callbacks, model.history])
        self._restore()
        size = 12 * sum(math.prod(weight.shape) for weight in model.trainable_weights) if model.built else 0
        every, after_fault = self._guard.settings.checkpoint.every_seconds, self._guard.assignment.after_fault
        self._scrutiny.before_first_step(at.step)
        self._interval = checkpoint.Interval(every, after_fault, size, time.monotonic())
        while at.epoch < call.epochs and not at.stopped:
            if at.trained:
                self._begin_epoch()
            else:
                self._train_epoch()
            self._end_epoch()
            self._between_steps(None)
        self._scrutiny.after_last_step(at.step)
        self._save()
        keras_compat.finalize_weights(model)
        self._callbacks.on_train_end(at.logs)
        return at

    def _announce(self) -> None:
        call, train = self._call, self._call.train
        self._guard.report(
            FitStarted(
                call.index,
                self._at.step,
                self._total,
                call.epochs,
                train.steps,
                train.batch_size,
                varying_shapes=train.varying_shapes,
                random_layers=random_augmentation(self._model),
                unfit_remedies=self._unfit,
                steps_per_execution=self._stride,
            )
        )

    def _restore(self) -> None:
        if self._stored is not None:
            training_state.restore(self._model, self._stored.arrays)
            self._callback_state.restore(self._stored.record["callbacks"], self._stored.arrays)

    def _begin_epoch(self) -> None:
        self._callbacks.on_epoch_begin(self._at.epoch)
        if self._at.batch:
            # Keras has just reset the metrics, and a scheduler has acted a second time on this epoch.
            self._restore()
        self._stored = None

    def _train_epoch(self) -> None:
        at = self._at
        self._first_batch = at.batch
        if self._bursts is None:
            self._train_through_keras()
        else:
            self._train_in_bursts(self._bursts)
        self._pulse.beat(Activity.USER_CODE)
        at.trained, at.stopped = True, self._model.stop_training

    def _train_in_bursts(self, loop: bursts.Bursts) -> None:
        at = self._at
        self._model.reset_metrics()
        self._begin_epoch()
        while not (at.trained or self._model.stop_training):
            self._begin_step()
            count = min(loop.next_count(self._guard.settings), self._reports.steps_to_next_point)
            count, logs = loop.run(at.epoch, at.batch, count)
            self._end_step(logs, count)

    def _train_through_keras(self) -> None:
        at, model = self._at, self._model
        batches = self._call.train.dataset(at.epoch, at.batch)
        relay = TrainingRelay(self._begin_epoch, self._begin_step, self._end_step)
        try:
            with (
                patched(model.optimizer, finalize_variable_values=lambda variables: None),
                own_errors(self._call.train),
            ):
                _keras_fit(model, batches, shuffle=False, verbose=0, callbacks=alone(relay, model))
        except RanOut:
            if not self._call.may_run_out:
                raise
            self._guard.report(
                Notice(f"The generator ran out of batches, so training ends at step {at.step:,}.")
            )
            model.stop_training = True
        except ValueError as error:
            # A source of unknown length may have been saved at its last batch, and Keras 2 refuses an empty rest.
            if not (at.batch == self._first_batch > 0 and "non-empty" in str(error)):
                raise

    def _begin_step(self) -> None:
        at, train = self._at, self._call.train
        for listener in self._batch_listeners:
            listener.on_train_batch_begin(at.batch)
        seen = train.exact and self._whole_epochs > 0
        self._pulse.beat(activity_of(at.batch, self._first_batch, train.steps, seen))
        self._step_began = time.monotonic()

    def _end_step(self, logs: Logs, count: int | None = None) -> None:
        seconds = time.monotonic() - self._step_began
        at, steps = self._at, self._call.train.steps
        count = count or (self._stride if steps is None else min(self._stride, steps - at.batch))
        at.batch += count
        at.step += count
        at.logs, at.trained = logs, at.batch == steps
        self._pulse.beat(Activity.USER_CODE, at.step)
        self._reports.add(count, seconds, logs)
        self._scrutiny.check_loss(logs.get("loss"), at.step)
        for listener in self._batch_listeners:
            listener.on_train_batch_end(at.batch - 1, logs)
        self._scrutiny.race(seconds / count, at.epoch)
        if not self._model.stop_training:
            self._between_steps(logs.get("loss"))

    def _end_epoch(self) -> None:
        at, call = self._at, self._call
        self._reports.flush()
        logs, stopped = dict(at.logs), at.stopped
        if self._validation is not None and call.validates_after(at.epoch):
            try:
                scores = self._validation.run(self._callbacks)
            except Stop:
                self._save_and_stop()
            logs |= {f"val_{name}": value for name, value in scores.items()}
        self._callbacks.on_epoch_end(at.epoch, logs)
        self._guard.report(EpochEnded(at.epoch, at.step, scalars(logs), call.index))
        self._whole_epochs += self._first_batch == 0
        at.epoch, at.batch, at.logs, at.trained = at.epoch + 1, 0, logs, False
        at.stopped = stopped or self._model.stop_training

    def _between_steps(self, loss: float | None) -> None:
        if self._guard.link.told_to_stop:
            self._save_and_stop()
        if self._scrutiny.check_if_due(self._at.step, loss) or time.monotonic() >= self._interval.due_at:
            self._save()

    def _save_and_stop(self) -> None:
        if not self._guard.stopping_for_a_fault:  # A leaking or crawling GPU has no room for one more check.
            self._scrutiny.check(self._at.step)
        self._save()
        raise Stop

    def _save(self) -> None:
        self._reports.flush()
        at, began = self._at, time.monotonic()
        arrays = training_state.capture(self._model) if at.step else {}
        whole = at.step > 0 and training_state.weights_are_finite(self._model, arrays)
        if whole:
            record: dict[str, Any] = {
                "position": {**vars(at), "logs": scalars(at.logs)},
                "fingerprint": self._call.fingerprint,
                "callbacks": self._callback_state.capture(arrays),
            }
            checkpoint.save(
                checkpoint.Checkpoint(record, arrays), self._guard.folder, self._call.index, at.step
            )
        now = time.monotonic()
        self._interval.saved(now, now - began)
        if whole:
            self._guard.report(
                CheckpointSaved(at.step, now - began, self._scrutiny.trusts(at.step), self._call.index)
            )

    def _steps_left(self) -> int | None:
        return None if self._total is None else self._total - self._at.step

    def _point_values(self, seconds_per_step: float) -> dict[str, float]:
        values = {
            "learning_rate": self._rate.now(self._at.epoch),
            "step_seconds": seconds_per_step,
        }
        if self._call.train.batch_size and seconds_per_step:
            values["examples_per_second"] = self._call.train.batch_size / seconds_per_step
        return values
