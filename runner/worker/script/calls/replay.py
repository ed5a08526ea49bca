"""After a restart: finds a fit call's record, has it proved, and plays it back.

A replayed step draws its batch and returns its recorded logs, so that Keras and every callback do just what they
did. Wherever a callback had read a variable, that is put back first.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

import tensorflow as tf

from macml.runner.policy.pace import LONG_RUN_SECONDS, duration
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.tensorflow.keras_step import plain
from macml.runner.worker.backends.tensorflow.model_step import ModelStep
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.script.calls.identity import Identity, batch_digest
from macml.runner.worker.script.calls.proof import Proof
from macml.runner.worker.script.calls.recordings import Entry, Recording, Recordings, from_json
from macml.runner.worker.script.calls.step_state import StepState
from macml.runner.worker.state.checkpoint import Checkpoint
from macml.runner.worker.state.training_state import Arrays, Mismatch

NO_MORE_DATA = (StopIteration, tf.errors.OutOfRangeError)
_SLOW_SECONDS = 30.0


class Replay:
    def __init__(self, guard: Guard, recordings: Recordings, state: StepState, is_stream: bool) -> None:
        self._guard, self._recordings, self._state, self._is_stream = guard, recordings, state, is_stream
        self._began, self._has_run = time.monotonic(), set[str]()
        self._fresh: set[str] | None = None
        """The variables that are as they were after the last step. None for all."""
        self._load_again: Arrays | None = None
        self._is_long_and_unedited = self._is_made_up = False
        self.seconds = 0.0
        """How long the recorded steps took."""

    def open_with(self, me: Identity, fill: Callable[[Recording], int]) -> tuple[Recording, int]:
        """A record that `fill` makes up from a checkpoint alone, and the steps before its first entry."""
        self._recording, self._is_made_up = (
            Recording(self._recordings, self._recordings.take_number(), me),
            True,
        )
        return self._recording, fill(self._recording)

    def open(
        self, me: Identity, proof: Proof, is_exact: bool, step: ModelStep, batches: list[Any], source: Any
    ) -> Recording:
        """The call's record, or else an empty one. `is_exact` says that its variables are all of a step's state."""
        fit, stored = self._recordings.find(me)
        if stored is not None:
            recorded = Identity(**stored.record["identity"])
            self._recording = Recording(self._recordings, fit, replace(recorded, call=me.call))
            first_step = functools.partial(self._real_step, step, batches, source)
            verdict = functools.partial(proof.verdict, stored, recorded.weights == me.weights, first_step)
            if self._takes_up(stored, is_exact) and self._is_proved(stored, batches, verdict):
                self.seconds = stored.record["seconds"]
                proof.goes_on_from(stored.record)
                return self._recording
            self._recordings.discard_from(fit)
        self._recording = Recording(self._recordings, fit, me)
        return self._recording

    def _takes_up(self, stored: Checkpoint, is_exact: bool) -> bool:
        name, say = f"Fit call {self._recording.fit + 1}", self._guard.say_once
        is_long = stored.record["seconds"] >= LONG_RUN_SECONDS
        self._is_long_and_unedited = is_long and not self._recordings.is_edited_since(stored)
        if not (is_exact or stored.record["whole"]):
            cause = (
                f"{name} has steps that depend on more than its variables, such as on tf.random or on Python"
            )
            if not is_long:
                say(f"{cause}. So that it ends as an unbroken run would, it trains from the start.")
                return False
            say(
                f"{cause}. It goes on from its checkpoint, but may draw other numbers than an unbroken run would."
            )
        if not self._recording.take_up(stored):
            say(f"The record of the steps of {name.lower()} is damaged, so it trains from the start.")
            return False
        return True

    def _is_proved(self, stored: Checkpoint, batches: list[Any], verdict: Callable[..., bool | None]) -> bool:
        first = self._recording.to_replay[0]
        if first.batch not in (None, batch_digest(batches)):
            is_proved, cause = self._may_meet_other_batches(), "it is given other batches"
        elif (found := verdict(from_json(first.logs), self._recordings.is_edited_since(stored))) is not None:
            is_proved, cause = found, "its steps give other numbers"
        else:
            is_proved, cause = self._is_long_and_unedited, "its record cannot be proved"
            if is_proved:
                self._go_on_unproved("could not be computed again, since its steps draw random numbers")
        if (
            not is_proved and "train" in self._has_run
        ):  # That step may have left more behind than its variables.
            self.train_again(cause)
        if not is_proved:
            self._guard.say_once(self._recordings.why_again(self._recording.fit, cause))
        return is_proved

    def _may_meet_other_batches(self) -> bool:
        """A pipeline may draw what no seed fixes, and that must not cost a long run its progress."""
        if self._is_long_and_unedited and self._is_stream:
            self._go_on_unproved("is given other batches than before the restart")
        elif self._is_long_and_unedited:
            self._guard.say_once(
                "The same data gives other batches than before the restart, as another seed would."
            )
        return self._is_long_and_unedited

    def _go_on_unproved(self, why: str) -> None:
        self._guard.unproved(
            f"fit call {self._recording.fit + 1} goes on from its checkpoint, though it {why}"
        )

    def _real_step(self, step: ModelStep, batches: list[Any], source: Any) -> Any:
        self._has_run.add(step.name)
        run = functools.partial(step.on_batches, batches, source)
        return plain(EvalSteps(self._guard).run_step(run, Activity.FIRST_STEP, eager=step.is_eager))

    def step(self, step: ModelStep, source: Any, batches: list[Any] | None) -> Entry:
        """In place of one call of `train_function` or `test_function`."""
        self._guard.link.pulse.beat(Activity.USER_CODE)
        try:
            batches = batches or step.draw(source)
        except NO_MORE_DATA:
            self.next("no data")
            raise
        if (
            step.is_eager and step.name not in self._has_run
        ):  # With no graph, only a step makes the variables.
            self._real_step(step, batches, source)
        if (
            self._recording.to_replay[self._recording.length].kind == "no data"
        ):  # It ran out within this call.
            self.next("no data")
            with contextlib.suppress(*NO_MORE_DATA):
                step.draw(source)
                self.train_again("its data is longer than it was")
            raise StopIteration
        if step.name == "train":
            self._fresh = set()
        entry, arrays = self.next(step.name)
        if entry.batch not in (None, batch_digest(batches)) and not self._may_meet_other_batches():
            self.train_again("it is given other batches")
        if self._recording.is_replaying:
            self._load_again = arrays
        if time.monotonic() - self._began > _SLOW_SECONDS:
            self._guard.say_once(
                f"To go on exactly, fit call {self._recording.fit + 1} draws the batches of its finished steps again. "
                f"Its input is slow, so that takes over {duration(_SLOW_SECONDS)}."
            )
        return entry

    def next(self, kind: str) -> tuple[Entry, Arrays | None]:
        """The next entry, with the state that was kept after it loaded."""
        try:
            entry, arrays = self._recording.replay()
            if entry.kind != kind:
                raise Mismatch("its steps come in another order")
            if arrays is not None:
                if kind == "end" and not self._is_made_up and self._state.set_otherwise_than(arrays):
                    raise Mismatch("its callbacks set another learning rate, or another variable")
                self._state.load(arrays)
                is_whole = self._fresh is None or self._state.is_whole(arrays)
                self._fresh = None if is_whole else {*(self._fresh or ()), *arrays}
        except Mismatch as error:
            self.train_again(str(error))
        return entry, arrays

    def callbacks_have_read(self, names: Iterable[str], everything: bool) -> None:
        if self._fresh is not None and self._recording.is_replaying and not self._is_made_up:
            # Keras itself reads the metrics, and a replay gives it their logs.
            stale = [name for name in names if name not in self._fresh and not name.startswith("metrics/")]
            if everything or stale:
                self.train_again("its callbacks read variables that they did not read before")

    def after_callbacks(self) -> None:
        """A step's state was kept after the callbacks had acted, and now they have."""
        arrays, self._load_again = self._load_again, None
        if arrays is not None:
            self._state.load(arrays)

    def train_again(self, cause: str) -> NoReturn:
        self._recordings.start_again(self._recording.fit, cause)
