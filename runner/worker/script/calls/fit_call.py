"""One call of Keras's own `fit`. Its steps are guarded and recorded, and after a restart they are replayed.

A replayed step draws its batch and returns its recorded logs, so that Keras and every callback do just what they
did. Wherever a callback had looked at the weights, those are put back first.
"""

from __future__ import annotations

import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf
from tensorflow.python.eager.record import VariableWatcher

from macml.callbacks import keras_compat
from macml.callbacks.blame import random_augmentation
from macml.callbacks.comparing.step_graph import StepGraph
from macml.callbacks.events import DataLoaded, EpochEnded, FitEnded, FitStarted
from macml.runner.policy.pace import LONG_RUN_SECONDS, duration
from macml.runner.records.protocol import Activity
from macml.runner.worker.engines.tensorflow.keras_step import LearningRate, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.model_step import ModelStep
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.guard.steps import EvalSteps, Steps, activity_of
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.recordings import (
    Entry,
    Recording,
    Recordings,
    can_be_recorded,
    from_json,
)
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.training_state import Arrays, Mismatch

NO_MORE_DATA = (StopIteration, tf.errors.OutOfRangeError)
_SLOW_REPLAY_SECONDS = 30.0


class _Traced(BaseException):
    """Leaves a step once its graph is ready, before that runs."""


class Epochs(keras.callbacks.Callback):
    """Our one callback among the script's. It hears no batch, so Keras treats the others as it would."""

    def __init__(self, call: FitCall) -> None:
        super().__init__()
        self._call, self._supports_tf_logs = call, True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._call.begin_epoch(epoch, self.params or {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._call.end_epoch(epoch, scalars(plain(logs)))


class FitCall:
    def __init__(
        self, guard: Guard, recordings: Recordings, model: keras.Model, given: Mapping[str, Any]
    ) -> None:
        self.model, self._guard, self._recordings = model, guard, recordings
        self._known, self._python_state = identity.fit_call(model, given), identity.python_state()
        self._is_stream, self._batch_size = identity.content(given["x"]) is None, given["batch_size"]
        self._state = StepState(model)
        self._recording: Recording | None = None
        self._steps: Steps | None = None
        self._traced: set[str] = set()
        self._params: Mapping[str, Any] = {}
        self._step = self._epoch = self._batch = self._test_batch = self._whole_epochs = self._trained_at = 0
        self._began, self._seconds_before = time.monotonic(), 0.0
        self._watcher: VariableWatcher | None = None
        self._epoch_end: Arrays | None = None
        """The state as the latest epoch's last step left it, until the next step."""
        self._epoch_end_was_read = self._is_whole = False
        self._load_again: Arrays | None = None
        self._scores: list[tuple[int, dict[str, float]]] = []
        self.weights_were_read = False
        """Since the last step. It is set from outside too, when a callback runs a graph or predicts."""
        self.evaluating = 0
        self.first_batch: Any = None
        self.opening: Callable[[Recording], int] | None = None
        """In place of the search for a recording: fills one, and returns the steps before its first entry."""

    @property
    def has_begun(self) -> bool:
        return self._recording is not None

    def begin_epoch(self, epoch: int, params: Mapping[str, Any]) -> None:
        self._epoch, self._batch, self._params = epoch, 0, params
        if self._steps is not None:
            self._steps.begin_epoch(epoch)

    def end_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        self._whole_epochs += (
            self._steps is not None and self._batch <= self._step - self._steps.started.first_step
        )
        self._scores.append((_mark_of(self._epoch_end or {}), logs))
        if self._steps is not None:
            self._guard.report(EpochEnded(epoch, self._step, logs, self._steps.started.fit))

    def step(self, step: ModelStep, source: Any) -> Any:
        """In place of one call of `train_function` or `test_function`."""
        with self._between_callbacks():
            batches = None
            if step.name not in self._traced:
                batches = step.draw(source)
                self._trace(step, batches, source)
            if step.name == "train":
                self._leave_the_epoch_end()
            assert self._recording is not None
            if self._recording.is_replaying:
                return self._replay(step, source, batches)
            run = (
                functools.partial(step, source)
                if batches is None
                else lambda: step.on_batches(batches, source)
            )
            try:
                return self._train(step, run) if step.name == "train" else self._test(step, run)
            except NO_MORE_DATA:
                self._recording.add(Entry("no data"))
                raise

    def end_pass(self) -> None:
        """After the last step of an epoch or an evaluation, before Keras reads the metrics."""
        if (recording := self._recording) is None:
            return
        with self._between_callbacks():
            self._test_batch, arrays = 0, None
            if recording.is_replaying:
                arrays = self._next_recorded("end")[1]
            else:
                recording.add(Entry("end"))
                if self.evaluating:
                    recording.keep(recording.length - 1, self._state.capture(small=True))
                elif self._steps is not None:
                    self._steps.end_epoch()
            if not self.evaluating:
                self._epoch_end, self._trained_at = arrays or self._state.capture(), recording.length - 1
                self._epoch_end_was_read = False

    def end(self, *, as_planned: bool) -> None:
        """`fit` has returned, or a callback has raised something that the script may catch."""
        self._note_reading()
        if self._recording is not None and self._recording.is_replaying:
            if as_planned:
                self._train_again("it ends sooner than it did")
            while self._recording.is_replaying:  # The script must not be left with stale weights.
                self._state.load(self._recording.replay()[1] or {})
        if (steps := self._steps) is not None:
            self._is_whole = True
            steps.finish()
            self._guard.report(FitEnded(self._step, self._final_scores(), steps.started.fit))

    def abandon(self) -> None:
        self._note_reading()
        if self._steps is not None:
            self._steps.close()

    @contextlib.contextmanager
    def _between_callbacks(self) -> Iterator[None]:
        self._note_reading()
        if (
            self._load_again is not None
        ):  # That state was taken after the callbacks had acted, and they now have.
            self._state.load(self._load_again)
            self._load_again = None
        try:
            yield
        finally:
            self._watcher = VariableWatcher().__enter__()

    def _note_reading(self) -> None:
        """Whether the callbacks have looked at the weights since the last step. If so, a replay needs them."""
        if (watcher := self._watcher) is not None:
            self.weights_were_read |= bool(watcher.watched_variables())
            watcher.__exit__(None, None, None)
        was_read, self._watcher, self.weights_were_read = self.weights_were_read, None, False
        if was_read and self._epoch_end is not None:
            self._epoch_end_was_read = True
        elif was_read and self._recording is not None and not self._recording.is_replaying:
            self._recording.keep(self._recording.length - 1, self._state.capture())

    def _leave_the_epoch_end(self) -> None:
        arrays, self._epoch_end = self._epoch_end, None
        if arrays is not None and self._recording is not None and not self._recording.is_replaying:
            self._recording.keep(
                self._trained_at, arrays if self._epoch_end_was_read else self._state.small_part(arrays)
            )

    def _trace(self, step: ModelStep, batches: list[Any], source: Any) -> None:
        """Keras makes the variables while it traces. So only then can the call be known, and a state be loaded."""
        graphs: list[Any] = []

        def leave(function: Any, inputs: Sequence[Any], run: Any) -> None:
            graphs.append(function)
            raise _Traced

        if not step.is_eager:
            with contextlib.suppress(_Traced), self._guard.graphs.step(leave):
                step.on_tensorflow(batches, source, self._guard.on_gpu)
            self._state.add_graph(step.name, graphs[0])
        self._traced.add(step.name)
        if step.name == "train":
            self.first_batch, self._spec = batches[0], getattr(source, "element_spec", None)
            self._open(is_exact=not step.is_eager and not StepGraph(graphs[0]).has_hidden_state)

    def _open(self, is_exact: bool) -> None:
        known = [self._known, identity.content(self.first_batch) if self._is_stream else None]
        me = identity.identity(known, self._state.capture(), self._python_state, self._guard.plan)
        self._fingerprint = me.call
        if self.opening is not None:
            self._recording = Recording(self._recordings, self._recordings.take_number(), me)
            self._step = self.opening(self._recording)
            return
        fit, stored = self._recordings.find(me)
        self._recording = Recording(self._recordings, fit, me)
        if stored is not None and not self._takes_up(self._recording, stored, is_exact):
            self._recordings.discard_from(fit)
            self._recording = Recording(self._recordings, fit, me)

    def _takes_up(self, recording: Recording, stored: Checkpoint, is_exact: bool) -> bool:
        name, say = f"Fit call {recording.fit + 1}", self._guard.say_once
        self._seconds_before = stored.record["seconds"]
        if not (is_exact or stored.record["whole"]):
            cause = (
                f"{name} has steps that depend on more than its variables, such as on tf.random or on Python"
            )
            if self._seconds_before < LONG_RUN_SECONDS:
                say(f"{cause}. So that it ends as an unbroken run would, it trains from the start.")
                return False
            say(
                f"{cause}. It goes on from its checkpoint, but may draw other numbers than an unbroken run would."
            )
        if not recording.take_up(stored):
            say(f"The record of the steps of {name.lower()} is damaged, so it trains from the start.")
            return False
        return True

    def _replay(self, step: ModelStep, source: Any, batches: list[Any] | None) -> Any:
        self._guard.link.pulse.beat(Activity.USER_CODE)
        try:
            batches = batches or step.draw(source)
        except NO_MORE_DATA:
            self._next_recorded("no data")
            raise
        assert self._recording is not None
        if (
            step.is_eager and f"{step.name} has run" not in self._traced
        ):  # With no graph, only that makes the variables.
            self._traced.add(f"{step.name} has run")
            EvalSteps(self._guard).compute(
                lambda: step.on_batches(batches, source), Activity.FIRST_STEP, eager=True
            )
        if (
            self._recording.to_replay[self._recording.length].kind == "no data"
        ):  # It ran out within this call.
            self._next_recorded("no data")
            with contextlib.suppress(*NO_MORE_DATA):
                step.draw(source)
                self._train_again("its data is longer than it was")
            raise StopIteration
        entry, arrays = self._next_recorded(step.name)
        self._step, self._batch = self._step + entry.steps, self._batch + entry.steps
        if step.name == "train":
            self._trained_at = self._recording.length - 1
        if arrays is not None and self._recording.is_replaying:
            self._load_again = arrays
        if time.monotonic() - self._began > _SLOW_REPLAY_SECONDS:
            self._guard.say_once(
                f"To go on exactly, fit call {self._recording.fit + 1} draws the batches of its finished steps again. "
                f"Its input is slow, so that takes over {duration(_SLOW_REPLAY_SECONDS)}."
            )
        return from_json(entry.logs)

    def _next_recorded(self, kind: str) -> tuple[Entry, Arrays | None]:
        assert self._recording is not None
        try:
            entry, arrays = self._recording.replay()
            if entry.kind != kind:
                raise Mismatch("its steps come in another order")
            if arrays is not None:
                if kind == "end" and self.opening is None and self._state.rate_differs_from(arrays):
                    raise Mismatch("its callbacks set another learning rate")
                self._state.load(arrays)
        except Mismatch as error:
            self._train_again(str(error))
        return entry, arrays

    def _train_again(self, cause: str) -> NoReturn:
        assert self._recording is not None
        self._recordings.start_again(self._recording.fit, cause)

    def _train(self, step: ModelStep, run: Callable[[], Any]) -> Any:
        steps, in_epoch = self._guarded_steps(), self._params.get("steps")
        first = self._batch if self._step == steps.started.first_step else 0
        logs = steps.take(
            run,
            activity_of(self._batch, first, in_epoch, self._whole_epochs > 0 and not self._is_stream),
            eager=step.is_eager,
        )
        stride, flat = keras_compat.steps_per_execution(self.model), plain(logs)
        count = max(1, min(stride, in_epoch - self._batch)) if in_epoch else stride
        self._step, self._batch = self._step + count, self._batch + count
        self._trained_at = self._record(Entry("train", count, flat))
        steps.count(flat, count, step.latest_batch)
        steps.between(loss if isinstance(loss := flat.get("loss"), float) else None)
        return logs

    def _test(self, step: ModelStep, run: Callable[[], Any]) -> Any:
        steps = self._guarded_steps()
        logs = steps.compute(run, steps.eval_activity(self._test_batch), eager=step.is_eager)
        self._test_batch += 1
        self._record(Entry("test", 0, plain(logs)))
        steps.after_eval_step()
        return logs

    def _record(self, entry: Entry) -> int:
        assert self._recording is not None
        if not can_be_recorded(entry.logs):
            self._guard.say_once(
                "The logs of a step are not all numbers, so its fit call gets no checkpoints."
            )
            self._recording.close()
        self._recording.add(entry)
        return self._recording.length - 1

    def _guarded_steps(self) -> Steps:
        """From the first step that is really computed."""
        if self._steps is None:
            guard, model, in_epoch = self._guard, self.model, self._params.get("steps")
            assert self._recording is not None
            epochs, tensors = self._params.get("epochs") or 1, tf.nest.flatten(self.first_batch)
            shapes = [spec.shape for spec in tf.nest.flatten(self._spec) if isinstance(spec, tf.TensorSpec)]
            rate = LearningRate(model, changed_by_callbacks=True)
            started = FitStarted(
                self._recording.fit,
                self._step,
                in_epoch and self._step + max(0, (epochs - self._epoch) * in_epoch - self._batch),
                epochs,
                in_epoch,
                next((t.shape[0] for t in tensors if getattr(t, "shape", None)), self._batch_size),
                varying_shapes=any(shape.rank is None or None in shape[1:] for shape in shapes),
                random_layers=random_augmentation(model),
                unfit_remedies=guard.unfit_remedies,
                steps_per_execution=keras_compat.steps_per_execution(model),
                optimizer=type(getattr(model.optimizer, "inner_optimizer", model.optimizer)).__name__,
                learning_rate=rate.now(0),
            )
            guard.report(DataLoaded(guard.assignment.job.name, self._fingerprint))
            self._steps = Steps(
                guard,
                started,
                capture=self._capture,
                model=model,
                nan_is_fatal=guard.may_move,
                rate=lambda: rate.now(0),
            )
            self._steps.begin_epoch(self._epoch, self._batch)
            self._began = time.monotonic()
        return self._steps

    def _capture(self) -> Checkpoint | None:
        assert self._recording is not None
        arrays = self._epoch_end or self._state.capture()
        seconds = self._seconds_before + time.monotonic() - self._began
        return self._recording.checkpoint(arrays, self._trained_at, whole=self._is_whole, seconds=seconds)

    def _final_scores(self) -> dict[str, float]:
        """Those of the epoch whose weights the model now has, as after `restore_best_weights`, or else the last."""
        now = _mark_of(self._state.capture())
        found = [logs for mark, logs in self._scores if mark == now] or [logs for _, logs in self._scores]
        return {
            name: value
            for name, value in (found[-1] if found else {}).items()
            if name not in ("lr", "learning_rate")
        }


def _mark_of(arrays: Arrays) -> int:
    """Tells one epoch's weights from another's, at little cost."""
    weights = (
        array for name, array in arrays.items() if name.startswith("model/") and array.dtype.kind == "f"
    )
    return zlib.crc32(b"".join(array.ravel()[:64].tobytes() for array in weights))
