"""Whether a worker may serve another job, which must then end on the same bits as in a fresh one."""

from __future__ import annotations

import os
import sys
from typing import Any

from macml.callbacks.measuring.footprint import footprint_mb
from macml.runner.worker.guard.attempt import Guard

_MOST_GROWTH_MB = 500


class Reuse:
    """Decides after each job whether its worker is as good as new."""

    def __init__(self) -> None:
        self._first_mb: float | None = None

    @property
    def has_served(self) -> bool:
        """Whether this worker has already finished a job and stayed for another."""
        return self._first_mb is not None

    def is_safe_after(self, guard: Guard) -> bool:
        """Return whether the job that has just ended left nothing behind that could change the next one's result."""
        plan = guard.plan
        if not guard.assignment.job.may_share_a_worker or guard.link.told_to_stop:
            return False
        # A remedy that was taken on the way cannot be taken off.
        if plan.engine == "mlx" or not set(plan.remedies) <= set(guard.assignment.plan.remedies):
            return False
        if guard.on_gpu and _has_batch_norm(guard.model):  # Metal would keep its epsilon for the next model.
            return False
        now = footprint_mb(os.getpid()) or float("inf")
        self._first_mb = self._first_mb or now
        return now - self._first_mb < _MOST_GROWTH_MB


def _has_batch_norm(model: Any) -> bool:
    """Return whether the model has a BatchNormalization layer at any depth."""
    batch_norm = sys.modules["keras"].layers.BatchNormalization
    return any(isinstance(layer, batch_norm) for layer in model._flatten_layers())
