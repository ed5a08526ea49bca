"""One `macml.runner.steps` loop: a hand-written loop that has checkpoints.

The loop's body is the user's, so it cannot be replayed. After a restart the finished batches are drawn and not yielded,
and the state is loaded from the checkpoint. Checkpoints lie just before a turn, so the last turn is always made, and
leaves its Python values behind.
"""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from macml.callbacks.events import FitEnded, FitStarted
from macml.callbacks.patching import wrap
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import Steps
from macml.runner.worker.script.calls import identity
from macml.runner.worker.script.calls.identity import Identity
from macml.runner.worker.script.calls.recording import checkpoint_of
from macml.runner.worker.script.calls.recordings import FoundCheckpoint, Recordings
from macml.runner.worker.script.calls.step_state import variables_in
from macml.runner.worker.state import training_state
from macml.runner.worker.state.checkpoint import Checkpoint

UNFIT_REMEDIES = {"micro_batch": "A hand-written loop cuts its own batches."}


@dataclass
class EarlierLoops:
    """What the earlier loops over the same models and optimizers have shown, as in earlier epochs."""

    first_weights: str | None = None
    length: int | None = None


class PrintedText:
    """What the turns of a loop print, kept for when they are skipped and standard output has been cut back."""

    def __init__(self) -> None:
        self.of_first_turn: list[str] = []
        self.of_later_turns: list[str] = []

    @contextlib.contextmanager
    def keeping(self, turn: int) -> Iterator[None]:
        """Keep what is written to `sys.stdout` inside the block, as the text of this turn."""
        kept = self.of_later_turns if turn else self.of_first_turn

        def write(stock: Callable[[str], int], text: str) -> int:
            kept.append(text)
            return stock(text)

        take_off = wrap(sys.stdout, "write", write) if hasattr(sys.stdout, "__dict__") else None
        try:
            yield
        finally:
            if take_off is not None:
                take_off()

    def to_json(self) -> list[str]:
        """Return the text of the first turn and that of the later ones."""
        return ["".join(self.of_first_turn), "".join(self.of_later_turns)]

    def print_again(self, stored: Sequence[str], *, with_first_turn: bool) -> None:
        """Print what `to_json` has stored. The first turn prints for itself if it was made again."""
        first, later = stored
        if with_first_turn:
            self.of_first_turn.append(first)
            sys.stdout.write(first)
        self.of_later_turns.append(later)
        sys.stdout.write(later)


class StepsLoop:
    """Yields the turns of one loop that have yet to be made."""

    def __init__(
        self, guard: Guard, recordings: Recordings, things: Sequence[Any], earlier: EarlierLoops
    ) -> None:
        """`things` are the models, optimizers, metrics and variables that the loop's body changes."""
        self._guard = guard
        self._recordings = recordings
        self._things = things
        self._earlier = earlier
        self._start = recordings.start_call()
        self._printed = PrintedText()
        self._batches_digest = 0
        self._has_reserved_room = False
        self._steps: Steps | None = None

    def turns(self, batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Yield the number and the batch of each turn from the checkpoint on."""
        length = _length_of(batches) or self._earlier.length
        turn = -1
        for turn, batch in enumerate(batches):
            if turn == 0:
                call, found = self._find_checkpoint(batches, batch)
                stored = found.checkpoint
                stored_turn = stored.record["turn"] if stored else 0
                # An optimizer makes its variables in its first step.
                repeats_first_turn = (
                    stored is not None and stored.arrays.keys() != variables_in(self._things).keys()
                )
            with contextlib.suppress(Exception):  # A batch may be any object at all.
                self._batches_digest = identity.batch_digest(batch, self._batches_digest)
            if turn < stored_turn:
                if turn == 0 and repeats_first_turn:
                    with self._keeping_output(turn):
                        yield turn, batch
                continue
            if self._steps is None:
                if turn:
                    self._restore(found, with_first_turn=not repeats_first_turn)
                self._steps = self._begin(found, call, turn, length)
            is_last = turn == (length or 2) - 1
            if is_last and not (stored and stored_turn == turn):
                self._steps.check_and_save()
            else:
                self._steps.maybe_check_and_save()
            began = time.monotonic() - self._guard.checks.seconds
            with self._keeping_output(turn):
                yield turn, batch
            self._steps.count_turn(time.monotonic() - self._guard.checks.seconds - began)
        if turn >= 0:
            self._earlier.length = turn + 1
            if self._steps is None:
                self._recordings.start_again(found.fit, "it has fewer batches")

    def close(self) -> None:
        """Report the end of the loop, however it has ended."""
        if self._steps is not None:
            self._steps.close()
            self._guard.report(FitEnded(self._steps.step, {}, self._steps.started.fit))

    def _keeping_output(self, turn: int) -> contextlib.AbstractContextManager[None]:
        """Return a block that keeps what a turn prints, if standard output is a file that a restart cuts back."""
        return (
            self._printed.keeping(turn)
            if self._guard.assignment.script.rewinds_stdout
            else contextlib.nullcontext()
        )

    def _find_checkpoint(self, batches: Any, first_batch: Any) -> tuple[Identity, FoundCheckpoint]:
        """Return the identity under which the loop is stored, and what was found under it."""
        given = [
            [type(thing).__name__ for thing in self._things],
            identity.content(batches) or identity.content(first_batch),
        ]
        if self._earlier.first_weights is None:
            arrays = training_state.read(variables_in(self._things))
            call = identity.identity(given, arrays, identity.python_state(), self._guard.plan)
        else:  # The last turn before was made again, and another device would have rounded it otherwise.
            call = Identity(identity.digest(given), identity.digest(self._earlier.first_weights), "", "")
        found = self._recordings.find(call, self._start)
        if found.checkpoint is not None:
            call = Identity(**found.checkpoint.record["identity"])
        self._earlier.first_weights = call.weights
        return call, found

    def _restore(self, found: FoundCheckpoint, *, with_first_turn: bool) -> None:
        """Load the state from before the checkpoint's turn, and make up for the turns that were skipped."""
        stored = found.checkpoint
        assert stored is not None
        if stored.record.get("batches", self._batches_digest) != self._batches_digest:
            if not found.allows_other_batches:
                self._recordings.start_again(found.fit, "it is given other batches")
            self._guard.unproved(
                "a loop goes on from its checkpoint, though it is given other batches than before"
            )
        try:
            training_state.write(variables_in(self._things), stored.arrays)
        except training_state.Mismatch:
            self._recordings.start_again(found.fit, "it has other variables")
        version, words, gauss = stored.record["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(stored.record["numpy"]))
        self._recordings.carry_over_inputs(stored)
        if self._guard.assignment.script.rewinds_stdout:
            self._printed.print_again(stored.record.get("printed", ("", "")), with_first_turn=with_first_turn)
        if not self._recordings.later_fits:
            self._guard.say_once(f"Loop {found.fit + 1} is continuing from step {stored.record['turn']:,}.")

    def _begin(self, found: FoundCheckpoint, call: Identity, turn: int, length: int | None) -> Steps:
        """Start guarding the loop at this turn."""
        # On the way to a later loop's checkpoint, nothing of this one is stored again.
        is_latest = not self._recordings.later_fits
        self._has_reserved_room = found.checkpoint is not None
        started = FitStarted(
            found.fit, turn, length, 1, length, None, unfit_remedies=UNFIT_REMEDIES, resumable=is_latest
        )
        return Steps(
            self._guard,
            started,
            capture=lambda: self._capture(found, call) if is_latest else None,
            trains=False,
        )

    def _capture(self, found: FoundCheckpoint, call: Identity) -> Checkpoint | None:
        """Return a checkpoint of the state before the present turn, or None if there is no room for one."""
        assert self._steps is not None
        arrays = training_state.read(variables_in(self._things))
        if not self._recordings.storage.reserve(found.fit, {} if self._has_reserved_room else arrays):
            return None
        self._has_reserved_room = True
        name, keys, *rest = np.random.get_state()
        return checkpoint_of(
            call,
            arrays,
            turn=self._steps.step,
            is_unfinished=self._steps.steps_left() != 1,
            batches=self._batches_digest,
            printed=self._printed.to_json(),
            provenance=self._recordings.describe(self._start),
            seconds=self._guard.age + (found.checkpoint.record["seconds"] if found.checkpoint else 0.0),
            python=random.getstate(),
            numpy=[name, np.asarray(keys).tolist(), *rest],
        )


def _length_of(batches: Any) -> int | None:
    """Return how many batches there are, or None if that is not known."""
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A dataset that does not know its own length.
        return None
