"""Plays a fit call's recording back.

A replayed step draws its batch and returns its recorded logs, so that Keras and every callback do just what they did.
Wherever a callback had read a variable, that is put back first. If the call turns out to differ from its recording, the
script has been shown a past that is not its own, and a new process trains the call again.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from macml.runner.policy.pace import duration
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.step_function import StepFunction, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.script.calls.identity import batch_digest
from macml.runner.worker.script.calls.recording import RecordedEntry, Recording
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.training_state import Arrays, Mismatch

_SLOW_SECONDS = 30.0


@dataclass(frozen=True)
class ReplayTerms:
    """How strictly a recording is held against the call."""

    seconds: float = 0.0
    """How long the recorded steps took."""
    allows_other_batches: bool = False
    """A pipeline may draw what no seed fixes, and that must not cost a long run its progress."""
    is_stream: bool = False
    is_made_up: bool = False
    """It stands for a checkpoint that has no record of its steps, so callbacks cannot be held to it."""


class Replay:
    """The playback of one recording, which for a new call is empty."""

    def __init__(
        self, guard: Guard, recordings: Recordings, state: StepState, recording: Recording, terms: ReplayTerms
    ) -> None:
        self.recording = recording
        self.terms = terms
        self._guard = guard
        self._recordings = recordings
        self._state = state
        self._began = time.monotonic()
        self.computed_functions: set[str] = set()
        """The step functions, "train" or "test", that have really run."""
        self._fresh: set[str] | None = None
        """The variables that are as they were after the last step. None stands for all."""
        self._load_again: Arrays | None = None

    def accepts_batches(self, entry: RecordedEntry, batches: list[Any]) -> bool:
        """Return whether the replay may go on with these batches for an entry, and say so if they differ."""
        if entry.batch in (None, batch_digest(batches)):
            return True
        if self.terms.allows_other_batches and self.terms.is_stream:
            self.go_on_unproved("is given other batches than before the restart")
        elif self.terms.allows_other_batches:
            self._guard.say_once(
                "The same data gives other batches than before the restart, as another seed would."
            )
        return self.terms.allows_other_batches

    def go_on_unproved(self, why: str) -> None:
        """Report that the result is not verified, because the call goes on although it `why`."""
        self._guard.unproved(
            f"fit call {self.recording.fit + 1} goes on from its checkpoint, though it {why}"
        )

    def compute_step(self, step: StepFunction, batches: list[Any], source: Any) -> Any:
        """Really run one step outside the recording, and return its logs."""
        self.computed_functions.add(step.name)
        run = functools.partial(step.on_batches, batches, source)
        return plain(EvalSteps(self._guard).run_step(run, Activity.FIRST_STEP, eager=step.is_eager))

    def step(self, step: StepFunction, source: Any, batches: list[Any] | None) -> RecordedEntry:
        """Draw the batches of one call of a step function, unless they are given, and return its entry."""
        self._guard.link.pulse.beat(Activity.USER_CODE)
        try:
            batches = batches or step.draw(source)
        except step.no_more_data:
            self.next("no data")
            raise
        # With no graph, only a step makes the variables.
        if step.is_eager and step.name not in self.computed_functions:
            self.compute_step(step, batches, source)
        if self.recording.to_replay[self.recording.length].kind == "no data":
            self._run_out_within_the_call(step, source)
        if step.name == "train":
            self._fresh = set()
        entry, arrays = self.next(step.name)
        if not self.accepts_batches(entry, batches):
            self.train_again("it is given other batches")
        if self.recording.is_replaying:
            self._load_again = arrays
        if time.monotonic() - self._began > _SLOW_SECONDS:
            self._guard.say_once(
                f"To resume exactly, fit call {self.recording.fit + 1} draws the batches of its finished steps again. "
                f"Its input is slow, so that takes over {duration(_SLOW_SECONDS)}."
            )
        return entry

    def _run_out_within_the_call(self, step: StepFunction, source: Any) -> NoReturn:
        """Replay a call of several steps whose data ended before its last."""
        self.next("no data")
        with contextlib.suppress(*step.no_more_data):
            step.draw(source)
            self.train_again("its data is longer than it was")
        raise StopIteration

    def next(self, kind: str) -> tuple[RecordedEntry, Arrays | None]:
        """Return the next entry, which must be of this kind, and load the state that was kept after it."""
        try:
            entry, arrays = self.recording.replay()
            if entry.kind != kind:
                raise Mismatch("its steps come in another order")
            if arrays is not None:
                if kind == "end" and not self.terms.is_made_up and self._state.set_otherwise_than(arrays):
                    raise Mismatch("its callbacks set another learning rate, or another variable")
                self._state.load(arrays)
                is_whole = self._fresh is None or self._state.is_whole(arrays)
                self._fresh = None if is_whole else {*(self._fresh or ()), *arrays}
        except Mismatch as error:
            self.train_again(str(error))
        return entry, arrays

    def skip_to_the_end(self) -> None:
        """Load the rest of the recording at once, so that a script which leaves `fit` early has no stale weights."""
        while self.recording.is_replaying:
            _, arrays = self.recording.replay()
            self._state.load(arrays or {})

    def callbacks_have_read(self, names: Iterable[str], everything: bool) -> None:
        """Train again if the callbacks have read a variable that the recording could not make fresh."""
        if self._fresh is not None and self.recording.is_replaying and not self.terms.is_made_up:
            # Keras itself reads the metrics, and a replay gives it their logs.
            stale = [name for name in names if name not in self._fresh and not name.startswith("metrics/")]
            if everything or stale:
                self.train_again("its callbacks read variables that they did not read before")

    def after_callbacks(self) -> None:
        """Load the last step's state once more, since it was kept after the callbacks had acted."""
        arrays = self._load_again
        self._load_again = None
        if arrays is not None:
            self._state.load(arrays)

    def train_again(self, cause: str) -> NoReturn:
        """Give the recording up, and leave this process for one that trains the call from the start."""
        self._recordings.start_again(self.recording.fit, cause)
