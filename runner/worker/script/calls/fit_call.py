"""One call of Keras's own `fit`, whose steps are guarded, and recorded so that a restart can replay them.

Keras keeps its loop and calls `FitCall` in place of each step. Keras makes a model's variables while it traces the first
step, so only then can the call be matched with a recording. From there each step is either played back (`replay.py`) or
computed and recorded (`computed_steps.py`). Either way, Keras and the callbacks must see just what they would under
`python`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from macml.callbacks.events import EpochEnded, MetricsDescribed
from macml.runner.worker.backends.step_function import StepFunction, TracedStep, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.computed_steps import ComputedSteps, OpenedFit
from macml.runner.worker.script.calls.fit_progress import FitProgress
from macml.runner.worker.script.calls.kept_states import KeptStates
from macml.runner.worker.script.calls.kept_weights import KeptWeights
from macml.runner.worker.script.calls.proof import Proof
from macml.runner.worker.script.calls.recording import RecordedEntry, Recording, from_json
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.script.calls.replay import Replay, ReplayTerms
from macml.runner.worker.script.calls.replay_search import FirstStep, find_replay
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.metric_directions import find_directions

FillRecording = Callable[[Recording], int]
"""Makes up a recording from a checkpoint that has none, and returns the steps before its first entry."""


class Epochs(keras.callbacks.Callback):
    """Our one callback among the script's. It hears no batch, so Keras treats the others as it would."""

    def __init__(self, call: FitCall) -> None:
        super().__init__()
        self._call = call
        self._supports_tf_logs = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Tell the fit call that an epoch begins."""
        self._call.begin_epoch(epoch, self.params or {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Tell the fit call the scores with which an epoch has ended."""
        self._call.end_epoch(epoch, scalars(plain(logs)))


class EpochsOnOneThread(Epochs):
    """Our callback under PyTorch. It hears the ends of batches, only so that Keras calls all callbacks on this thread.

    Keras would hand each batch's logs to a second thread, so as not to wait for the GPU. The guard has waited and
    fetched them already, and it sees only what a callback reads on the main thread.
    """

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Do nothing."""

    on_test_batch_end = on_train_batch_end


@dataclass(frozen=True)
class _Running:
    """The parts that a fit call has from its first step on."""

    opened: OpenedFit
    computed: ComputedSteps


class FitCall:
    """Stands in for the step functions of one model, while one call of `fit` lasts."""

    def __init__(
        self,
        guard: Guard,
        recordings: Recordings,
        kept: KeptWeights,
        given: Mapping[str, Any],
        fill: FillRecording | None = None,
    ) -> None:
        """`given` are the arguments of `fit`. With `fill`, no recording is searched for."""
        self.model = kept.model
        self._guard = guard
        self._recordings = recordings
        self._kept = kept
        self._fill = fill
        self._data = identity.FitData.of(given)
        self._start = recordings.start_call()
        self._state = StepState(self.model)
        self._progress = FitProgress()
        self._traced: set[str] = set()
        self._running: _Running | None = None
        self._has_described_metrics = False
        self.evaluating = 0
        """How many calls of `evaluate` on this model are under way."""

    @property
    def has_begun(self) -> bool:
        """Whether Keras has asked for the first training step."""
        return self._running is not None

    @property
    def first_batch(self) -> Any:
        """The call's first batch, or None before it has begun."""
        return self._running and self._running.opened.first_batch

    def model_was_run(self) -> None:
        """Note that a callback has run a model, and so may have read any variable."""
        if self._running is not None:
            self._running.opened.states.note_all_read()

    def begin_epoch(self, epoch: int, params: Mapping[str, Any]) -> None:
        """Note the start of an epoch. `params` are those that Keras gives its callbacks."""
        self._progress.begin_epoch(epoch, params.get("epochs"), params.get("steps"))
        if self._running is not None:
            self._running.computed.begin_epoch()

    def end_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        """Note the scores of an epoch, and report them unless the journal has them already."""
        running = self._running
        arrays = running.opened.states.latest() if running else self._state.capture()
        if self._kept.note_epoch(epoch, logs, arrays):
            self.model_was_run()  # So that the recording keeps these weights.
        if not self._has_described_metrics:
            self._has_described_metrics = True
            self._guard.report(MetricsDescribed(find_directions(self.model, logs)))
        if running is None:
            return
        running.computed.end_epoch()
        fit = running.opened.replay.recording.fit
        if running.computed.has_begun or self._guard.assignment.lacks_the_end_of(fit, epoch):
            self._guard.report(EpochEnded(epoch, self._progress.step, logs, fit))

    def step(self, step: StepFunction, source: Any) -> Any:
        """Replay or compute one call of `train_function` or `test_function`, and return its logs."""
        batches = None
        if self._running is None:
            batches = step.draw(source)
            self._running = self._open(step, batches, source)
        states, replay = self._running.opened.states, self._running.opened.replay
        with states.between_callbacks():
            if step.name not in self._traced:
                batches = step.draw(source)
                self._trace(step, batches, source)
            if step.name == "train":
                states.leave_epoch_end()
            if not replay.recording.is_replaying:
                return self._running.computed.step(step, source, batches)
            entry = replay.step(step, source, batches)
            self._progress.advance(entry.steps)
            if step.name == "train":
                states.note_trained()
            return from_json(entry.logs)

    def end_pass(self) -> None:
        """Note the last step of an epoch or an evaluation, before Keras reads the metrics."""
        if self._running is None:
            return
        states, replay = self._running.opened.states, self._running.opened.replay
        with states.between_callbacks():
            arrays = None
            if replay.recording.is_replaying:
                _, arrays = replay.next("end")
            else:
                replay.recording.add(RecordedEntry("end"))
                self._running.computed.end_pass(is_evaluation=bool(self.evaluating))
            if not self.evaluating:
                states.note_epoch_end(arrays)

    def end(self, *, as_planned: bool) -> None:
        """Finish the call, after `fit` has returned or a callback has raised something that the script may catch."""
        if self._running is None:
            return
        replay = self._running.opened.replay
        self._running.opened.states.take_in_reads()
        if replay.recording.is_replaying and as_planned:
            replay.train_again("it ends sooner than it did")
        replay.skip_to_the_end()
        scores = self._kept.end_fit(replay.recording.fit, self._progress.step)
        if self._running.computed.has_begun:
            self._running.computed.finish(scores, as_planned=as_planned)
        elif as_planned:
            self._guard.say_once(
                "A fit call that had finished is replayed from its record, with no training."
            )

    def abandon(self) -> None:
        """Release what the call holds, after a fault or a stop."""
        if self._running is not None:
            self._running.opened.states.stop_watching()
            self._running.computed.close()

    def _trace(self, step: StepFunction, batches: list[Any], source: Any) -> TracedStep:
        """Have Keras prepare a step without running it, and add any variables of its graph to the call's state."""
        self._traced.add(step.name)
        traced = step.trace(batches, source)
        if traced.engine is not None:
            self._state.add_graph(step.name, traced.engine, traced.inputs)
        return traced

    def _open(self, step: StepFunction, batches: list[Any], source: Any) -> _Running:
        """Trace the first training step, and find the recording that this call may replay."""
        guard, recordings, data = self._guard, self._recordings, self._data
        traced = self._trace(step, batches, source)
        proof = Proof(guard, self._state, traced)
        call = identity.identity(data.digest, proof.first_state, data.python_state, guard.plan)
        if self._fill is None:
            first = FirstStep(step, batches, source, traced.is_exact, data.is_stream)
            replay = find_replay(guard, recordings, self._state, call, self._start, proof, first)
        else:
            recording = Recording(recordings.storage, recordings.take_number(), call)
            self._progress.step = self._fill(recording)
            proof.goes_on_from({})
            replay = Replay(guard, recordings, self._state, recording, ReplayTerms(is_made_up=True))
        opened = OpenedFit(
            state=self._state,
            replay=replay,
            states=KeptStates(self._state, replay, step.watch_reads),
            proof=proof,
            describe_provenance=lambda: recordings.describe(self._start),
            data=data,
            first_batches=batches,
            element_spec=getattr(source, "element_spec", None),
        )
        return _Running(opened, ComputedSteps(guard, self._kept, self._progress, opened))
