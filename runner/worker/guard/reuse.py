"""Whether a worker may serve another job, which must then end on the same bits as in a fresh one."""

from __future__ import annotations

import os
import sys
from typing import Any

from macml.callbacks.measuring.footprint import footprint_mb
from macml.runner.worker.guard.attempt import Guard

_MOST_GROWTH_MB = 500


class Reuse:
    def __init__(self) -> None:
        self._first_mb: float | None = None

    @property
    def has_served(self) -> bool:
        return self._first_mb is not None

    def is_safe_after(self, guard: Guard) -> bool:
        job, plan = guard.assignment.job, guard.plan
        if not job.may_share_a_worker or guard.link.told_to_stop:
            return False
        # A remedy that was taken on the way cannot be taken off.
        if guard.runtime is not None or not set(plan.remedies) <= set(guard.assignment.plan.remedies):
            return False
        if guard.on_gpu and _has_batch_norm(guard.model):  # Metal would keep its epsilon for the next model.
            return False
        now = footprint_mb(os.getpid()) or float("inf")
        self._first_mb = self._first_mb or now
        return now - self._first_mb < _MOST_GROWTH_MB


def _has_batch_norm(model: Any) -> bool:
    return any(
        isinstance(layer, sys.modules["keras"].layers.BatchNormalization) for layer in model._flatten_layers()
    )
