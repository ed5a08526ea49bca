"""`guarded_fit`: the training loop of a config job.

It hands the model's own step one batch after another, so that an epoch can start at any batch. Bursts take
the place of single steps where they suit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.blame import random_augmentation
from macml.callbacks.events import EpochEnded, FitStarted, MetricsDescribed, Notice
from macml.runner.data.batching.batches import Batches, raising_source_errors
from macml.runner.worker.backends.step_function import Logs
from macml.runner.worker.backends.tensorflow import bursts
from macml.runner.worker.backends.tensorflow.bursts import acts_on_batches
from macml.runner.worker.backends.tensorflow.keras_step import LearningRate
from macml.runner.worker.backends.tensorflow.model_step import OwnPass
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.guard.steps import Steps, choose_activity
from macml.runner.worker.link import Pause
from macml.runner.worker.state import checkpoint, training_state
from macml.runner.worker.state.callback_state import CallbackState, continue_csv_logs
from macml.runner.worker.state.metric_directions import find_directions
from macml.runner.worker.state.origin import Origin
from macml.runner.worker.training.loop.evaluation import Evaluation


@dataclass(frozen=True)
class FitArguments:
    """What a config job trains on, and for how long."""

    train: Batches
    epochs: int
    fingerprint: str
    """The fingerprint of the data. A checkpoint with another is refused."""
    validation: Batches | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    allows_bursts: bool = False


@dataclass
class Position:
    """How far a training has come. Each checkpoint stores it."""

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
    guard: Guard, model: keras.Model, call: FitArguments, also: Sequence[keras.callbacks.Callback] = ()
) -> Position:
    """Train a model under the guard, from the latest checkpoint if there is one, and return where it ended.

    `also` are callbacks of our own, which come before the user's.
    """
    return _TrainingLoop(guard, model, call, also).run()


class _TrainingLoop:
    """One training of a config job, from its first or its resumed step to its last."""

    def __init__(
        self, guard: Guard, model: keras.Model, call: FitArguments, also: Sequence[keras.callbacks.Callback]
    ) -> None:
        """Restore the latest checkpoint, set up the callbacks, and tell the guard that the fit starts."""
        self._guard = guard
        self._model = model
        self._call = call
        self._also = also
        self._origin = Origin(guard.assignment.job, model, guard.plan.is_reference, guard.report)
        unfit = guard.prepare_model(model, "train")
        self._stored = checkpoint.load_latest(guard.folder, 0, guard.report)
        self._at = Position()
        if self._stored is not None:
            self._resume_from(self._stored)
        train = call.train
        at = self._at
        self._callbacks = keras.callbacks.CallbackList(
            [*also, *call.callbacks],
            add_history=True,
            model=model,
            verbose=0,
            epochs=call.epochs,
            steps=train.steps,
        )
        # The list converts the logs again at every call, which takes longer than all our monitors.
        self._hears_batches = any(map(acts_on_batches, call.callbacks))
        rate = LearningRate(model, changed_by_callbacks=self._hears_batches)
        total_steps = None
        if train.steps is not None:
            total_steps = at.step + max(0, (call.epochs - at.epoch) * train.steps - at.batch)
        started = FitStarted(
            0,
            at.step,
            total_steps,
            call.epochs,
            train.steps,
            train.batch_size,
            varying_shapes=train.varying_shapes,
            random_layers=random_augmentation(model),
            unfit_remedies=unfit,
            steps_per_execution=keras_compat.steps_per_execution(model),
        )
        self._steps = Steps(
            guard,
            started,
            capture=self._capture,
            model=model,
            nan_is_fatal=True,
            rate=lambda: rate.now(self._at.epoch),
        )
        self._first_batch = self._whole_epochs = 0
        in_bursts = (
            call.allows_bursts
            and guard.plan.allows_bursts
            and bursts.can_run_in_bursts(model, call.callbacks)
        )
        self._step = OwnPass(guard, model, "train", train, in_bursts)
        self._validation = (
            Evaluation(self._steps, model, call.validation, in_bursts) if call.validation else None
        )

    def _resume_from(self, stored: checkpoint.Checkpoint) -> None:
        """Check that a checkpoint fits this data and model, and restore its weights and its position."""
        train = self._call.train
        if stored.record["fingerprint"] != self._call.fingerprint:
            raise training_state.Mismatch(
                "The data has changed since the checkpoint, so the run cannot continue from it. "
                "Put the data back as it was, or start a new run."
            )
        self._origin.continue_from(stored.record)
        training_state.create_variables(self._model, train.dataset(0).element_spec)
        self._guard.backend.write_state(self._model, stored.arrays)
        self._at = Position(**stored.record["position"])
        if not train.exact and self._at.epoch < self._call.epochs:
            self._guard.report(
                Notice("This data source resumes by skipping the finished batches, which may not be exact.")
            )
        continue_csv_logs(self._call.callbacks, self._at.epoch)

    def run(self) -> Position:
        """Train the remaining epochs, pausing if the assignment asks for that, and return the final position."""
        call = self._call
        at = self._at
        model = self._model
        model.stop_training = False
        self._callbacks.on_train_begin()
        self._callback_state = CallbackState([*self._also, *call.callbacks, model.history])
        self._restore()
        if not at.batch and self._guard.assignment.lacks_the_end_of(0, at.epoch - 1):
            self._guard.report(EpochEnded(at.epoch - 1, at.step, at.logs))
        while at.epoch < call.epochs and not at.stopped:
            if at.epoch >= (self._guard.assignment.pause_at or call.epochs):
                self._steps.check_and_save()
                raise Pause
            self._begin_epoch()
            if not at.trained:
                self._train_epoch()
            self._end_epoch()
            self._steps.maybe_check_and_save()
        self._steps.finish()
        keras_compat.finalize_weights(model)
        self._callbacks.on_train_end(at.logs)
        return at

    def _restore(self) -> None:
        """Put back the model's and the callbacks' state from the checkpoint that is being resumed, if any."""
        if self._stored is not None:
            self._guard.backend.write_state(self._model, self._stored.arrays)
            self._callback_state.restore(self._stored.record["callbacks"], self._stored.arrays)

    def _begin_epoch(self) -> None:
        """Reset the metrics and tell the callbacks that an epoch begins.

        In a resumed epoch, restore the checkpoint's state again.
        """
        at = self._at
        self._model.reset_metrics()
        self._steps.begin_epoch(at.epoch, at.batch)
        self._callbacks.on_epoch_begin(at.epoch)
        if at.batch:
            # The metrics have just been reset, and a scheduler has acted a second time on this epoch.
            self._restore()
        self._stored = None
        self._first_batch = at.batch

    def _train_epoch(self) -> None:
        """Make the remaining steps of the current epoch, until the data ends or a callback stops the training."""
        at = self._at
        model = self._model
        train = self._call.train
        self._step.begin(at.epoch, at.batch)
        with raising_source_errors(train):
            while not (at.trained or model.stop_training):
                if self._hears_batches:
                    self._callbacks.on_train_batch_begin(at.batch)
                activity = choose_activity(
                    at.batch, self._first_batch, train.steps, train.exact and self._whole_epochs > 0
                )
                try:
                    count, logs = self._steps.run_counted_step(
                        lambda: self._step.advance(at.batch, self._steps.steps_to_next_point),
                        activity,
                        eager=self._step.is_eager,
                    )
                except (StopIteration, tf.errors.OutOfRangeError):
                    break
                self._end_step(count, logs)
        at.trained = True
        at.stopped = model.stop_training

    def _end_step(self, count: int, logs: Logs) -> None:
        """Count the steps just made, tell the callbacks, and let the guard check or save."""
        at = self._at
        at.batch += count
        at.step += count
        at.logs = logs
        at.trained = at.batch == self._call.train.steps
        self._steps.count_steps(logs, count, self._step.latest_batch)
        if self._hears_batches:
            self._callbacks.on_train_batch_end(at.batch - 1, logs)
        if not self._model.stop_training:
            self._steps.maybe_check_and_save(logs.get("loss"))

    def _end_epoch(self) -> None:
        """Validate, tell the callbacks and the supervisor that the epoch has ended, and move the position to the next."""
        at = self._at
        self._steps.end_epoch()
        logs = dict(at.logs)
        stopped = at.stopped
        if self._validation is not None:
            logs |= {f"val_{name}": value for name, value in self._validation.run(self._callbacks).items()}
        self._callbacks.on_epoch_end(at.epoch, logs)
        if at.epoch == 0:
            self._guard.report(MetricsDescribed(find_directions(self._model, logs)))
        self._guard.report(EpochEnded(at.epoch, at.step, scalars(logs)))
        if self._first_batch == 0:
            self._whole_epochs += 1
        at.epoch = at.epoch + 1
        at.batch = 0
        at.logs = logs
        at.trained = False
        at.stopped = stopped or self._model.stop_training

    def _capture(self) -> checkpoint.Checkpoint:
        """Return a checkpoint of the model, the position and the callbacks as they are now."""
        at = self._at
        arrays = self._guard.backend.read_state(self._model)
        record: dict[str, Any] = {
            "position": {**vars(at), "logs": scalars(at.logs)},
            "fingerprint": self._call.fingerprint,
            "callbacks": self._callback_state.capture(arrays),
            **self._origin.record,
        }
        return checkpoint.Checkpoint(record, arrays)
