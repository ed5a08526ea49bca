"""Writes a loop's checkpoints, and decides when the next one is due."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from macml.callbacks.events import CheckpointSaved
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint, Interval

_BYTES_PER_WEIGHT = 12  # The weight and two moments, in float32.


class CheckpointWriter:
    """Saves the state of one fit call, prediction or hand-written loop."""

    def __init__(self, guard: Guard, fit: int, capture: Callable[[], Checkpoint | None], model: Any) -> None:
        """`capture` gives the state as it is, or None if it cannot be saved now. `model` is the one in training."""
        self._guard = guard
        self._fit = fit
        self._capture = capture
        self._model = model
        weights = model.trainable_weights if model is not None and model.built else ()
        size = _BYTES_PER_WEIGHT * sum(math.prod(weight.shape) for weight in weights)
        # A script's restart costs its whole start and a replay already, so it should lose few steps as well.
        often = guard.assignment.job.kind.owns_its_process
        every_seconds = guard.settings.checkpoint.every_seconds
        self._interval = Interval(every_seconds, guard.assignment.after_fault, size, time.monotonic(), often)

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last checkpoint."""
        return time.monotonic() >= self._interval.due_at

    def save(self, step: int, *, is_checked: bool) -> None:
        """Write a checkpoint at this step and report it, unless the state is no place to go on from."""
        began = time.monotonic()
        state = self._capture_if_sound(step)
        if state is not None and state.record:
            checkpoint.save(state, self._guard.folder, self._fit, step)
        now = time.monotonic()
        self._interval.saved(now, now - began)
        if state is not None:
            self._guard.report(CheckpointSaved(step, now - began, is_checked, self._fit))

    def _capture_if_sound(self, step: int) -> Checkpoint | None:
        """Return the state, or None for a model that has made no step or has diverged."""
        if self._model is None:
            return self._capture()
        state = self._capture() if step else None
        if state is None or not self._guard.backend.weights_are_finite(self._model, state.arrays):
            return None
        return state
