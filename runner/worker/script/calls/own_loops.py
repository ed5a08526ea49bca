"""A script's hand-written loops: any `tf.function` that updates weights, `train_on_batch`, and eager updates."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from macml.callbacks.events import FitEnded, FitStarted
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.step_function import plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps, Steps
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.script.calls.steps_loop import UNFIT_REMEDIES, EarlierLoops, StepsLoop


class InnerSteps(EvalSteps):
    """Steps inside a loop that has checkpoints."""

    def stop(self) -> None:
        """Do nothing, since the loop around these steps stops where its state can be saved."""


class OwnLoops:
    """Counts and guards the updates that a script makes outside `fit`."""

    def __init__(self, guard: Guard, recordings: Recordings) -> None:
        self._guard = guard
        self._recordings = recordings
        self._steps: Steps | None = None
        self._has_run: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updated_at: float | None = None
        self._earlier: dict[tuple[int, ...], EarlierLoops] = {}
        """By the `id` of each thing that a `steps` loop was given, what the loops over them have shown."""
        self.is_resumable = False
        """A `steps` loop is under way, and counts its own turns."""

    def step(self, kind: Any, run: Callable[[], Any], *, eager: bool = False) -> Any:
        """Make one update and return its result. `kind` is the same for steps that take about as long."""
        activity = Activity.STEP if kind in self._has_run else Activity.FIRST_STEP
        self._has_run.add(kind)
        if self.is_resumable:
            return InnerSteps(self._guard).run_step(run, activity, eager=eager)
        if self._steps is None:
            fit = self._recordings.take_number()
            self._steps = Steps(
                self._guard,
                FitStarted(fit, 0, None, 1, None, None, unfit_remedies=UNFIT_REMEDIES, resumable=False),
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
        """Close the present hand-written loop, as a fit call begins or the script ends."""
        if (steps := self._steps) is not None:
            self._steps = self._updated_at = None
            steps.close()
            self._guard.report(FitEnded(steps.step, {}, steps.started.fit))

    def resumable(self, batches: Iterable[Any], things: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Run a `macml.runner.steps` loop over the batches, with checkpoints of `things`."""
        self.end()
        loop = StepsLoop(
            self._guard,
            self._recordings,
            things,
            self._earlier.setdefault(tuple(map(id, things)), EarlierLoops()),
        )
        self.is_resumable = True
        try:
            yield from loop.turns(batches)
        finally:
            self.is_resumable = False
            loop.close()
