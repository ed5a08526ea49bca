"""One call of Keras's own `fit`. Its steps are guarded, and recorded so that a restart can replay them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.blame import random_augmentation
from macml.callbacks.comparing.graph_engine import GraphEngine, engine_of
from macml.callbacks.events import DataLoaded, EpochEnded, FitEnded, FitStarted, MetricsDescribed
from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
from macml.runner.worker.backends.tensorflow.keras_step import LearningRate, plain
from macml.runner.worker.backends.tensorflow.model_step import ModelStep
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.guard.steps import Steps, choose_activity
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.kept_weights import KeptWeights
from macml.runner.worker.script.calls.proof import Proof
from macml.runner.worker.script.calls.reads import Reads
from macml.runner.worker.script.calls.recordings import (
    Entry,
    Recording,
    Recordings,
    can_be_recorded,
    from_json,
)
from macml.runner.worker.script.calls.replay import NO_MORE_DATA, Replay
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state import training_state
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.metric_directions import find_directions
from macml.runner.worker.state.training_state import Arrays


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
        self, guard: Guard, recordings: Recordings, kept: KeptWeights, given: Mapping[str, Any]
    ) -> None:
        model, self._kept = kept.model, kept
        self.model, self._guard, self._recordings = model, guard, recordings
        data = [identity.content(given[name]) for name in ("x", "y", "sample_weight", "validation_data")]
        self._data, self._python_state = identity.digest(data), identity.python_state()
        self._is_stream, self._batch_size = data[0] is None, given["batch_size"]
        self._state = StepState(model)
        self._replay = Replay(guard, recordings, self._state, self._is_stream)
        self._recording: Recording | None = None
        self._steps: Steps | None = None
        self._traced: set[str] = set()
        self._params: Mapping[str, Any] = {}
        self._step = self._epoch = self._batch = self._test_batch = self._whole_epochs = self._trained_at = 0
        self._began = time.monotonic()
        self._reads: Reads | None = None
        self._epoch_end: Arrays | None = None
        """The state as the latest epoch's last step left it, until the next step."""
        self._epoch_end_was_read = self._is_whole = False
        self._has_described_metrics = False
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
        if self._kept.note_epoch(epoch, logs, self._epoch_end or self._state.capture()):
            self.model_was_run()  # So that the recording keeps these weights.
        if not self._has_described_metrics:
            self._has_described_metrics = True
            self._guard.report(MetricsDescribed(find_directions(self.model, logs)))
        if (recording := self._recording) is not None and (
            self._steps is not None or self._guard.assignment.lacks_the_end_of(recording.fit, epoch)
        ):
            self._guard.report(EpochEnded(epoch, self._step, logs, recording.fit))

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
                entry = self._replay.step(step, source, batches)
                self._step, self._batch = self._step + entry.steps, self._batch + entry.steps
                if step.name == "train":
                    self._trained_at = self._recording.length - 1
                return from_json(entry.logs)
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
                arrays = self._replay.next("end")[1]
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
                self._replay.train_again("it ends sooner than it did")
            while self._recording.is_replaying:  # The script must not be left with stale weights.
                self._state.load(self._recording.replay()[1] or {})
        scores = self._kept.end_fit(self._recording.fit, self._step) if self._recording is not None else {}
        if (steps := self._steps) is not None:
            self._is_whole = True
            steps.finish()
            self._guard.report(FitEnded(self._step, scores, steps.started.fit))

    def abandon(self) -> None:
        if self._reads is not None:
            self._reads.close()
        if self._steps is not None:
            self._steps.close()

    @contextlib.contextmanager
    def _between_callbacks(self) -> Iterator[None]:
        self._note_reading()
        self._replay.after_callbacks()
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
        self._replay.callbacks_have_read(read.keys(), reads_all)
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
            with contextlib.suppress(_Traced), tensorflow_of(self._guard).graphs.step(leave):
                step.on_tensorflow(batches, source, one_at_a_time=True)
            self._state.add_graph(step.name, *graphs)
        self._traced.add(step.name)
        if step.name == "train":
            self.first_batch, self._spec = batches[0], getattr(source, "element_spec", None)
            engine = None if step.is_eager else engine_of(graphs[0])
            self._open(engine, graphs[1] if graphs else (), step, batches, source)

    def _open(
        self, engine: GraphEngine | None, inputs: Any, step: ModelStep, batches: list[Any], source: Any
    ) -> None:
        self._proof = Proof(self._guard, self._state, engine, inputs)
        self._fingerprint = identity.digest([self._data, identity.batch_digest(batches) * self._is_stream])
        me = identity.identity(self._data, self._proof.first_state, self._python_state, self._guard.plan)
        if self._opening is not None:
            self._recording, self._step = self._replay.open_with(me, self._opening)
            self._proof.goes_on_from({})
        else:
            is_exact = engine is not None and not engine.graph.has_hidden_state
            self._recording = self._replay.open(me, self._proof, is_exact, step, batches, source)

    def _train(self, step: ModelStep, run: Callable[[], Any], digest: int | None) -> Any:
        steps, in_epoch = self._guarded_steps(), self._params.get("steps")
        first = self._batch if self._step == steps.started.first_step else 0
        logs = steps.run_counted_step(
            run,
            choose_activity(self._batch, first, in_epoch, self._whole_epochs > 0 and not self._is_stream),
            eager=step.is_eager,
        )
        stride, flat = keras_compat.steps_per_execution(self.model), plain(logs)
        count = max(1, min(stride, in_epoch - self._batch)) if in_epoch else stride
        self._step, self._batch = self._step + count, self._batch + count
        self._trained_at = self._record(Entry("train", count, flat, digest))
        self._proof.saw_a_step(flat)
        steps.count_steps(flat, count, step.latest_batch)
        steps.maybe_check_and_save(loss if isinstance(loss := flat.get("loss"), float) else None)
        return logs

    def _test(self, step: ModelStep, run: Callable[[], Any], digest: int | None) -> Any:
        steps = self._guarded_steps()
        logs = steps.run_step(run, steps.eval_activity(self._test_batch), eager=step.is_eager)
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
                keeps_best=self._kept.keeps_best,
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
        seconds = self._replay.seconds + time.monotonic() - self._began
        facts = {
            "seconds": seconds,
            "sources": self._recordings.sources,
            "witnesses": self._proof.witnesses(arrays),
        }
        return self._recording.checkpoint(arrays, self._trained_at, whole=self._is_whole, **facts)
