"""One call of Keras's own `fit`. Its steps are guarded and recorded, and after a restart they are replayed.

A replayed step draws its batch and returns its recorded logs, so that Keras and every callback do just what they
did. Wherever a callback had read a variable, that is put back first. Only a record that is proved is replayed.
"""

from __future__ import annotations

import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.blame import random_augmentation
from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.events import DataLoaded, EpochEnded, FitEnded, FitStarted
from macml.runner.policy.pace import LONG_RUN_SECONDS, duration
from macml.runner.records.protocol import Activity
from macml.runner.worker.engines.tensorflow.keras_step import LearningRate, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.model_step import ModelStep
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.guard.steps import EvalSteps, Steps, activity_of
from macml.runner.worker.script.calls import identity, proof
from macml.runner.worker.script.calls.reads import Reads
from macml.runner.worker.script.calls.recordings import (
    Entry,
    Recording,
    Recordings,
    can_be_recorded,
    from_json,
)
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state import training_state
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
        data = [identity.content(given[name]) for name in ("x", "y", "sample_weight", "validation_data")]
        self._data, self._python_state = identity.digest(data), identity.python_state()
        self._is_stream, self._batch_size = data[0] is None, given["batch_size"]
        self._state = StepState(model)
        self._recording: Recording | None = None
        self._steps: Steps | None = None
        self._traced: set[str] = set()
        self._params: Mapping[str, Any] = {}
        self._step = self._epoch = self._batch = self._test_batch = self._whole_epochs = self._trained_at = 0
        self._began, self._seconds_before = time.monotonic(), 0.0
        self._reads: Reads | None = None
        self._fresh: set[str] | None = None
        """In a replay, the variables that are as they were after the last step. None for all."""
        self._is_long_and_unedited = False
        self._epoch_end: Arrays | None = None
        """The state as the latest epoch's last step left it, until the next step."""
        self._epoch_end_was_read = self._is_whole = False
        self._load_again: Arrays | None = None
        self._scores: list[tuple[int, dict[str, float]]] = []
        self._model_was_run = False
        self.evaluating = 0
        self.first_batch: Any = None
        self._opening: Callable[[Recording], int] | None = None

    @property
    def has_begun(self) -> bool:
        return self._recording is not None

    def open_with(self, fill: Callable[[Recording], int]) -> None:
        """In place of the search for a recording, `fill` one and return the steps before its first entry."""
        self._opening = fill

    def model_was_run(self) -> None:
        """By a callback, which may so have read any variable."""
        self._model_was_run = True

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
            try:
                # On the CPU, several steps in one call read their batches inside it, so only some get a digest.
                if self._guard.is_checked or keras_compat.steps_per_execution(self.model) == 1:
                    batches = batches or step.draw(source)
                run = functools.partial(step.on_batches, batches, source) if batches else lambda: step(source)
                digest = identity.batch_digest(batches) if batches else None
                return (self._train if step.name == "train" else self._test)(step, run, digest)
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
        self._fresh = None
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
            self._reads = Reads()

    def _note_reading(self) -> None:
        """What the callbacks have read since the last step is kept for a replay, and must be fresh in one."""
        read = self._state.changed_by_steps(self._reads.close()) if self._reads else {}
        reads_all = self._model_was_run or not self._state.are_small(read)
        self._reads, self._model_was_run = None, False
        if (recording := self._recording) is None or not (read or reads_all):
            return
        if recording.is_replaying and self._fresh is not None and self._opening is None:
            # Keras itself reads the metrics, and a replay gives it their logs.
            stale = [name for name in read.keys() - self._fresh if not name.startswith("metrics/")]
            if reads_all or stale:
                self._train_again("its callbacks read variables that they did not read before")
        if self._epoch_end is not None:
            self._epoch_end_was_read |= reads_all
        elif not recording.is_replaying:
            recording.keep(
                recording.length - 1, self._state.capture() if reads_all else training_state.read(read)
            )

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
            graphs.extend([function, inputs])
            raise _Traced

        if not step.is_eager:
            with contextlib.suppress(_Traced), self._guard.graphs.step(leave):
                step.on_tensorflow(batches, source, one_at_a_time=True)
            self._state.add_graph(step.name, *graphs)
        self._traced.add(step.name)
        if step.name == "train":
            self.first_batch, self._spec = batches[0], getattr(source, "element_spec", None)
            engine = None if step.is_eager else engine_of(graphs[0])
            self._proof = proof.Proof(self._guard, self._state, engine, graphs[1] if graphs else ())
            self._is_exact = engine is not None and not engine.graph.has_hidden_state
            self._open(step, batches, source)

    def _open(self, step: ModelStep, batches: list[Any], source: Any) -> None:
        me = identity.identity(self._data, self._proof.first_state, self._python_state, self._guard.plan)
        self._fingerprint = identity.digest([self._data, identity.batch_digest(batches) * self._is_stream])
        if self._opening is not None:
            self._recording = Recording(self._recordings, self._recordings.take_number(), me)
            self._step = self._opening(self._recording)
            self._proof.goes_on_from({})
            return
        fit, stored = self._recordings.find(me)
        recorded = identity.Identity(**stored.record["identity"]) if stored else me
        recording = self._recording = Recording(self._recordings, fit, replace(recorded, call=me.call))
        if stored is None:
            return
        first_step = functools.partial(self._step_outside_the_record, step, batches, source)
        if self._takes_up(recording, stored) and self._is_proved(
            stored, recorded.weights == me.weights, batches, first_step
        ):
            self._seconds_before = stored.record["seconds"]
            self._proof.goes_on_from(stored.record)
        else:
            self._recordings.discard_from(fit)
            self._recording = Recording(self._recordings, fit, me)

    def _is_proved(
        self, stored: Checkpoint, same_weights: bool, batches: list[Any], first_step: Callable[[], Any]
    ) -> bool:
        assert self._recording is not None
        first, cause = self._recording.to_replay[0], "its steps give other numbers"
        if first.batch not in (None, identity.batch_digest(batches)):
            if self._may_meet_other_batches():
                return True
            cause = "it is given other batches"
        else:
            is_edited = self._recordings.is_edited_since(stored)
            verdict = self._proof.verdict(stored, from_json(first.logs), same_weights, is_edited, first_step)
            if verdict is True:
                return True
            if verdict is None and self._is_long_and_unedited:
                self._goes_on_unproved("could not be computed again, since its steps draw random numbers")
                return True
            cause = "its record cannot be proved" if verdict is None else cause
        if "train has run" in self._traced:
            self._train_again(cause)
        self._guard.say_once(self._recordings.why_again(self._recording.fit, cause))
        return False

    def _may_meet_other_batches(self) -> bool:
        """A pipeline may draw what no seed fixes, and that must not cost a long run its progress."""
        if self._is_long_and_unedited and self._is_stream:
            self._goes_on_unproved("is given other batches than before the restart")
        elif self._is_long_and_unedited:
            self._guard.say_once(
                "The same data gives other batches than before the restart, as another seed would."
            )
        return self._is_long_and_unedited

    def _goes_on_unproved(self, why: str) -> None:
        assert self._recording is not None
        self._guard.unproved(
            f"fit call {self._recording.fit + 1} goes on from its checkpoint, though it {why}"
        )

    def _step_outside_the_record(self, step: ModelStep, batches: list[Any], source: Any) -> Any:
        self._traced.add(f"{step.name} has run")
        run = functools.partial(step.on_batches, batches, source)
        return plain(EvalSteps(self._guard).compute(run, Activity.FIRST_STEP, eager=step.is_eager))

    def _takes_up(self, recording: Recording, stored: Checkpoint) -> bool:
        name, say = f"Fit call {recording.fit + 1}", self._guard.say_once
        is_long = stored.record["seconds"] >= LONG_RUN_SECONDS
        self._is_long_and_unedited = is_long and not self._recordings.is_edited_since(stored)
        if not (self._is_exact or stored.record["whole"]):
            cause = (
                f"{name} has steps that depend on more than its variables, such as on tf.random or on Python"
            )
            if not is_long:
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
        # With no graph, only a step makes the variables.
        if step.is_eager and f"{step.name} has run" not in self._traced:
            self._step_outside_the_record(step, batches, source)
        if (
            self._recording.to_replay[self._recording.length].kind == "no data"
        ):  # It ran out within this call.
            self._next_recorded("no data")
            with contextlib.suppress(*NO_MORE_DATA):
                step.draw(source)
                self._train_again("its data is longer than it was")
            raise StopIteration
        if step.name == "train":
            self._fresh = set()
        entry, arrays = self._next_recorded(step.name)
        if entry.batch not in (None, identity.batch_digest(batches)) and not self._may_meet_other_batches():
            self._train_again("it is given other batches")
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
                if kind == "end" and self._opening is None and self._state.set_otherwise_than(arrays):
                    raise Mismatch("its callbacks set another learning rate, or another variable")
                self._state.load(arrays)
                is_whole = self._fresh is None or self._state.is_whole(arrays)
                self._fresh = None if is_whole else {*(self._fresh or ()), *arrays}
        except Mismatch as error:
            self._train_again(str(error))
        return entry, arrays

    def _train_again(self, cause: str) -> NoReturn:
        assert self._recording is not None
        self._recordings.start_again(self._recording.fit, cause)

    def _train(self, step: ModelStep, run: Callable[[], Any], digest: int | None) -> Any:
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
        self._trained_at = self._record(Entry("train", count, flat, digest))
        self._proof.saw_a_step(flat)
        steps.count(flat, count, step.latest_batch)
        steps.between(loss if isinstance(loss := flat.get("loss"), float) else None)
        return logs

    def _test(self, step: ModelStep, run: Callable[[], Any], digest: int | None) -> Any:
        steps = self._guarded_steps()
        logs = steps.compute(run, steps.eval_activity(self._test_batch), eager=step.is_eager)
        self._test_batch += 1
        self._record(Entry("test", 0, plain(logs), digest))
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
        facts = {
            "seconds": seconds,
            "sources": self._recordings.sources,
            "witnesses": self._proof.witnesses(arrays),
        }
        return self._recording.checkpoint(arrays, self._trained_at, whole=self._is_whole, **facts)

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
