"""The steps of a fit call that are really computed: each is guarded, added to the recording, and checkpointed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from macml.callbacks import keras_compat
from macml.callbacks.blame import random_augmentation
from macml.callbacks.events import DataLoaded, FitEnded, FitStarted
from macml.runner.worker.backends.step_function import StepFunction, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import Steps, choose_activity
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.fit_progress import FitProgress
from macml.runner.worker.script.calls.kept_states import KeptStates
from macml.runner.worker.script.calls.kept_weights import KeptWeights
from macml.runner.worker.script.calls.proof import Proof
from macml.runner.worker.script.calls.recording import RecordedEntry, can_be_recorded
from macml.runner.worker.script.calls.replay import Replay
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.checkpoint import Checkpoint


@dataclass(frozen=True)
class OpenedFit:
    """What is known of a fit call once its first step is traced and its recording is found."""

    state: StepState
    replay: Replay
    states: KeptStates
    proof: Proof
    describe_provenance: Callable[[], dict[str, Any] | None]
    data: identity.FitData
    first_batches: list[Any]
    element_spec: Any

    @property
    def first_batch(self) -> Any:
        """The first batch of the call."""
        return self.first_batches[0]


class ComputedSteps:
    """Takes over where the replay of a fit call ends, which for a new call is at its first step."""

    def __init__(self, guard: Guard, kept: KeptWeights, progress: FitProgress, opened: OpenedFit) -> None:
        self._guard = guard
        self._kept = kept
        self._progress = progress
        self._opened = opened
        self._recording = opened.replay.recording
        self._steps: Steps | None = None
        self._began = 0.0
        self._test_batch = 0
        self._has_made_a_whole_epoch = False
        self._is_exact = True
        self._ended_as_planned: bool | None = None
        """None until the call has ended."""

    @property
    def has_begun(self) -> bool:
        """Whether any step has been computed."""
        return self._steps is not None

    def begin_epoch(self) -> None:
        """Tell the guard that an epoch begins."""
        if self._steps is not None:
            self._steps.begin_epoch(self._progress.epoch)

    def end_epoch(self) -> None:
        """Note that an epoch has ended, so that later ones can hold no new shape of batch."""
        if self._steps is not None:
            computed = self._progress.step - self._steps.started.first_step
            self._has_made_a_whole_epoch |= self._progress.batch <= computed

    def step(self, step: StepFunction, source: Any, batches: list[Any] | None) -> Any:
        """Compute one call of a step function, on `batches` if they are drawn already, and return its logs."""
        try:
            # On the CPU, several steps in one call read their batches inside it, so only some get a digest.
            if self._guard.is_checked or keras_compat.steps_per_execution(self._kept.model) == 1:
                batches = batches or step.draw(source)
            run = functools.partial(step.on_batches, batches, source) if batches else lambda: step(source)
            digest = identity.batch_digest(batches) if batches else None
            return self._train(step, run, digest) if step.name == "train" else self._test(step, run, digest)
        except step.no_more_data:
            self._recording.add(RecordedEntry("no data"))
            raise

    def end_pass(self, *, is_evaluation: bool) -> None:
        """Keep the metrics that Keras is about to read after an evaluation, or end the epoch's steps."""
        self._test_batch = 0
        if is_evaluation:
            self._recording.keep(self._recording.length - 1, self._opened.state.capture(small=True))
        elif self._steps is not None:
            self._steps.end_epoch()

    def finish(self, scores: dict[str, float], *, as_planned: bool) -> None:
        """Check and save the end of the call, and report its scores."""
        self._ended_as_planned = as_planned
        self._guarded_steps().finish()
        self._guard.report(FitEnded(self._progress.step, scores, self._recording.fit))

    def close(self) -> None:
        """Release the guard's monitors without saving."""
        if self._steps is not None:
            self._steps.close()

    def _train(self, step: StepFunction, run: Callable[[], Any], digest: int | None) -> Any:
        """Compute and record one call of `train_function`."""
        steps, progress = self._guarded_steps(), self._progress
        first_batch = progress.batch if progress.step == steps.started.first_step else 0
        has_seen_all_shapes = self._has_made_a_whole_epoch and not self._opened.data.is_stream
        activity = choose_activity(progress.batch, first_batch, progress.steps_per_epoch, has_seen_all_shapes)
        logs = steps.run_counted_step(run, activity, eager=step.is_eager)
        plain_logs = plain(logs)
        self._is_exact &= not step.has_shown_hidden_state
        count = progress.steps_in_next_call(keras_compat.steps_per_execution(self._kept.model))
        progress.advance(count)
        self._record(RecordedEntry("train", count, plain_logs, digest))
        self._opened.states.note_trained()
        self._opened.proof.saw_a_step(plain_logs)
        steps.count_steps(plain_logs, count, step.latest_batch)
        loss = plain_logs.get("loss")
        steps.maybe_check_and_save(loss if isinstance(loss, float) else None)
        return _logs_for_keras(logs, plain_logs)

    def _test(self, step: StepFunction, run: Callable[[], Any], digest: int | None) -> Any:
        """Compute and record one call of `test_function`."""
        steps = self._guarded_steps()
        logs = steps.run_step(run, steps.eval_activity(self._test_batch), eager=step.is_eager)
        self._test_batch += 1
        plain_logs = plain(logs)
        self._record(RecordedEntry("test", 0, plain_logs, digest))
        steps.after_eval_step()
        return _logs_for_keras(logs, plain_logs)

    def _record(self, entry: RecordedEntry) -> None:
        """Add a step to the recording, which ends for good at one whose logs cannot be stored."""
        if not can_be_recorded(entry.logs):
            self._guard.say_once(
                "The logs of a step are not all numbers, so its fit call gets no checkpoints."
            )
            self._recording.close()
        self._recording.add(entry)

    def _guarded_steps(self) -> Steps:
        """Return the guard's side of the call, which starts with the first step that is really computed."""
        if self._steps is not None:
            return self._steps
        guard, model, progress, opened = self._guard, self._kept.model, self._progress, self._opened
        if progress.step:
            number = self._recording.fit + 1
            guard.say_once(
                f"Fit call {number} is replayed, and training is continuing from step {progress.step:,}."
            )
        read_rate = functools.partial(keras_compat.read_learning_rate, model.optimizer)
        guard.report(DataLoaded(guard.assignment.job.name, opened.data.fingerprint(opened.first_batches)))
        self._steps = Steps(
            guard,
            self._describe_start(read_rate()),
            capture=self._capture,
            model=model,
            nan_is_fatal=guard.may_move,
            rate=read_rate,
        )
        self._steps.begin_epoch(progress.epoch, progress.batch)
        self._began = time.monotonic()
        return self._steps

    def _describe_start(self, learning_rate: float) -> FitStarted:
        """Build the event that announces the computed steps."""
        model, progress, opened = self._kept.model, self._progress, self._opened
        tensors = [
            one for one in keras_compat.nest.flatten(opened.first_batch) if getattr(one, "shape", None)
        ]
        specs = [
            spec
            for spec in keras_compat.nest.flatten(opened.element_spec)
            if type(spec).__name__ == "TensorSpec"
        ]
        return FitStarted(
            self._recording.fit,
            progress.step,
            progress.total_steps,
            progress.epochs,
            progress.steps_per_epoch,
            tensors[0].shape[0] if tensors else opened.data.batch_size,
            varying_shapes=any(spec.shape.rank is None or None in spec.shape[1:] for spec in specs),
            random_layers=random_augmentation(model),
            unfit_remedies=self._guard.unfit_remedies,
            steps_per_execution=keras_compat.steps_per_execution(model),
            optimizer=type(getattr(model.optimizer, "inner_optimizer", model.optimizer)).__name__,
            learning_rate=learning_rate,
            keeps_best=self._kept.keeps_best,
        )

    def _capture(self) -> Checkpoint | None:
        """Return a checkpoint of the call as it stands, or None if its recording has ended."""
        opened = self._opened
        arrays = opened.states.latest()
        return self._recording.checkpoint(
            arrays,
            opened.states.trained_at,
            whole=self._ended_as_planned is not None,
            is_exact=self._is_exact,
            is_unfinished=not self._ended_as_planned,
            seconds=opened.replay.terms.seconds + time.monotonic() - self._began,
            provenance=opened.describe_provenance(),
            witnesses=opened.proof.witnesses(arrays),
        )


def _logs_for_keras(logs: Any, plain_logs: dict[str, Any]) -> Any:
    """Return a step's logs for Keras's loop. Under PyTorch it gets those that we have fetched from the GPU already."""
    return dict(plain_logs) if keras_compat.ON_TORCH and can_be_recorded(plain_logs) else logs
