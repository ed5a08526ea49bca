"""A script's hand-written loops: any `tf.function` that updates weights, `train_on_batch`, and eager updates."""

from __future__ import annotations

import contextlib
import random
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.events import FitEnded, FitStarted
from macml.runner.policy.pace import LONG_RUN_SECONDS
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.tensorflow.keras_step import plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps, Steps
from macml.runner.worker.script.calls import identity, proof
from macml.runner.worker.script.calls.identity import Identity
from macml.runner.worker.script.calls.recordings import Recordings, checkpoint_of
from macml.runner.worker.script.calls.step_state import variables_in
from macml.runner.worker.state import training_state
from macml.runner.worker.state.checkpoint import Checkpoint

_UNFIT = {"micro_batch": "A hand-written loop cuts its own batches."}


class InnerSteps(EvalSteps):
    """Steps inside a loop that has checkpoints."""

    def stop(self) -> None:
        """The loop around these steps stops, where its state can be saved."""


class OwnLoops:
    def __init__(self, guard: Guard, recordings: Recordings) -> None:
        self._guard, self._recordings = guard, recordings
        self._steps: Steps | None = None
        self._has_run: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updated_at: float | None = None
        self._earlier: dict[tuple[int, ...], tuple[str, int | None]] = {}
        """For the things that a `steps` loop was given: what its first weights stand for, and its length."""
        self._batches_seen = 0
        self._first_turn: Any = None
        self.is_resumable = False
        """A `steps` loop is under way, and counts its own turns."""

    def updates_weights(self, function: Any, inputs: Sequence[Any]) -> bool:
        engine = engine_of(function)
        return any(getattr(engine.variables.get(id(inputs[at])), "trainable", False) for at in engine.written)

    def step(self, kind: Any, run: Callable[[], Any], *, eager: bool = False) -> Any:
        """One update. `kind` is the same for steps that take about as long."""
        activity = Activity.STEP if kind in self._has_run else Activity.FIRST_STEP
        self._has_run.add(kind)
        if self.is_resumable:
            return InnerSteps(self._guard).run_step(run, activity, eager=eager)
        if self._steps is None:
            fit = self._recordings.take_number()
            self._steps = Steps(
                self._guard, FitStarted(fit, 0, None, 1, None, None, unfit_remedies=_UNFIT, resumable=False)
            )
        steps = self._steps
        result = steps.run_counted_step(run, activity, eager=eager)
        if eager:  # The update is only the last part of such a step.
            now = time.monotonic()
            steps.seconds, self._updated_at = now - (self._updated_at or now - steps.seconds), now
        steps.count_steps(plain(result))
        steps.maybe_check_and_save()
        return result

    def end(self) -> None:
        """A fit call begins, or the script ends."""
        if (steps := self._steps) is not None:
            self._steps = self._updated_at = None
            steps.close()
            self._guard.report(FitEnded(steps.step, {}, steps.started.fit))

    def resumable(self, batches: Iterable[Any], things: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Checkpoints lie just before a turn, so the last turn is always made, and leaves its Python values."""
        self.end()
        key = tuple(map(id, things))
        stands_for, length = self._earlier.get(key, (None, None))
        length = _length_of(batches) or length
        steps: Steps | None = None
        turn, stored, self._batches_seen = -1, None, 0
        self.is_resumable = True
        try:
            for turn, batch in enumerate(batches):
                if not turn:
                    me = self._identity(batches, batch, things, stands_for)
                    fit, stored = self._recordings.find(me)
                    me = Identity(**stored.record["identity"]) if stored else me
                    self._earlier[key] = me.weights, length
                    self._first_turn = stored and stored.record.get("first_turn")
                    before = training_state.read(variables_in(things))
                with contextlib.suppress(Exception):  # A batch may be any object at all.
                    self._batches_seen = identity.batch_digest(batch, self._batches_seen)
                if stored is not None and turn < stored.record["turn"]:
                    is_edited = not turn and self._recordings.is_edited_since(stored)
                    # An optimizer makes its variables in its first step.
                    if is_edited or (not turn and stored.arrays.keys() != variables_in(things).keys()):
                        yield turn, batch
                    if is_edited and not (
                        self._first_turn and proof.agree(self._witness(before, things), self._first_turn)
                    ):
                        self._recordings.start_again(fit, "its first turn gives other numbers")
                    continue
                if steps is None:
                    steps = self._begin(fit, turn, length, me, things, stored)
                if turn == (length or 2) - 1 and not (stored and stored.record["turn"] == turn):
                    steps.check_and_save()
                else:
                    steps.maybe_check_and_save()
                began = time.monotonic() - self._guard.checks.seconds
                yield turn, batch
                if not turn:
                    self._first_turn, before = self._witness(before, things), {}
                steps.count_turn(time.monotonic() - self._guard.checks.seconds - began)
            if turn >= 0:
                self._earlier[key] = me.weights, turn + 1
                if steps is None:
                    self._recordings.start_again(fit, "it has fewer batches")
        finally:
            self.is_resumable = False
            if steps is not None:
                steps.close()
                self._guard.report(FitEnded(steps.step, {}, steps.started.fit))

    def _witness(self, before: training_state.Arrays, things: Sequence[Any]) -> proof.Witness:
        return proof.witness(self._guard, (), before, training_state.read(variables_in(things)))

    def _identity(self, batches: Any, first: Any, things: Sequence[Any], stands_for: str | None) -> Identity:
        call = [
            [type(thing).__name__ for thing in things],
            identity.content(batches) or identity.content(first),
        ]
        if stands_for is None:
            arrays = training_state.read(variables_in(things))
            return identity.identity(call, arrays, identity.python_state(), self._guard.plan)
        # The last turn before was made again, and another device would have rounded it otherwise.
        return Identity(identity.digest(call), identity.digest(stands_for), "", "")

    def _begin(
        self,
        fit: int,
        turn: int,
        length: int | None,
        me: Identity,
        things: Sequence[Any],
        stored: Checkpoint | None,
    ) -> Steps:
        if stored is not None and turn:
            if stored.record.get("batches", self._batches_seen) != self._batches_seen:
                if stored.record["seconds"] < LONG_RUN_SECONDS or self._recordings.is_edited_since(stored):
                    self._recordings.start_again(fit, "it is given other batches")
                self._guard.unproved(
                    "a loop goes on from its checkpoint, though it is given other batches than before"
                )
            try:
                training_state.write(variables_in(things), stored.arrays)
            except training_state.Mismatch:
                self._recordings.start_again(fit, "it has other variables")
            version, words, gauss = stored.record["python"]
            random.setstate((version, tuple(words), gauss))
            np.random.set_state(tuple(stored.record["numpy"]))
        # On the way to a later loop's checkpoint, nothing of this one is stored again.
        is_latest, is_counted = not self._recordings.later_fits, stored is not None

        def capture() -> Checkpoint | None:
            nonlocal is_counted
            arrays = training_state.read(variables_in(things))
            if not (is_latest and self._recordings.has_room(fit, {} if is_counted else arrays)):
                return None
            is_counted, (name, keys, *rest) = True, np.random.get_state()
            facts = {
                "turn": steps.step,
                "batches": self._batches_seen,
                "first_turn": self._first_turn,
                "sources": self._recordings.sources,
                "seconds": self._guard.age + (stored.record.get("seconds", 0.0) if stored else 0.0),
                "python": random.getstate(),
                "numpy": [name, np.asarray(keys).tolist(), *rest],
            }
            return checkpoint_of(me, arrays, **facts)

        started = FitStarted(fit, turn, length, 1, length, None, unfit_remedies=_UNFIT, resumable=is_latest)
        steps = Steps(self._guard, started, capture=capture, trains=False)
        return steps


def _length_of(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A dataset that does not know its own.
        return None
