"""Counts how far one fit call has come. Replayed and computed steps count alike."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class FitProgress:
    """The position of a fit call. `step` counts the call's updates, and `batch` those of the present epoch."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    epochs: int = 1
    steps_per_epoch: int | None = None

    def begin_epoch(self, epoch: int, epochs: int | None, steps_per_epoch: int | None) -> None:
        """Move to the start of an epoch, with the plan that Keras has by now."""
        self.epoch = epoch
        self.batch = 0
        self.epochs = epochs or 1
        self.steps_per_epoch = steps_per_epoch

    def advance(self, steps: int) -> None:
        """Count some more steps."""
        self.step += steps
        self.batch += steps

    def steps_in_next_call(self, steps_per_execution: int) -> int:
        """Return how many steps the next call of the step function makes, which is fewer at an epoch's end."""
        if not self.steps_per_epoch:
            return steps_per_execution
        return max(1, min(steps_per_execution, self.steps_per_epoch - self.batch))

    @property
    def total_steps(self) -> int | None:
        """The step at which the call will end if no callback stops it, or None if its data has no length."""
        if not self.steps_per_epoch:
            return self.steps_per_epoch
        return self.step + max(0, (self.epochs - self.epoch) * self.steps_per_epoch - self.batch)
