"""Samples of a worker's memory and CPU use, taken from outside so that they outlive it."""

from __future__ import annotations

import math
import time

import psutil

from macml.callbacks.events import SystemSampled
from macml.callbacks.measuring.footprint import default_limit_mb, footprint_mb
from macml.callbacks.measuring.system import reading

_SAMPLE_SECONDS = 0.25
_PUBLISH_SECONDS = 10.0


class Usage:
    """Follows how much memory and CPU time one worker uses."""

    def __init__(
        self, process: psutil.Process | None, limit_mb: float | None, has_helpers: bool = False
    ) -> None:
        """`has_helpers` says that its children hold its model, so that their memory counts as its own."""
        self._process = process
        self._has_helpers = has_helpers
        self._limit_mb = limit_mb or default_limit_mb()
        self._sampled_at = self._published_at = float("-inf")
        self._published_cpu_seconds = 0.0
        self._peak_mb = 0.0
        self._rises = 0
        self.memory_share = 0.0
        self.cpu_seconds = 0.0
        self.stopped = False

    @property
    def memory_was_climbing(self) -> bool:
        """Whether memory kept reaching new peaks during training, which one oversized batch does not cause."""
        return self._rises >= 4

    def sample(self, now: float, step: int, training: bool) -> SystemSampled | None:
        """Take a reading if one is due, and return an event if it is also time to publish one."""
        if now - self._sampled_at < _SAMPLE_SECONDS:
            return None
        self._sampled_at = now
        process = self._process
        if process is None:
            return None
        status = reading(process.status)
        if (times := reading(process.cpu_times)) is not None:
            self.cpu_seconds = times.user + times.system
        self.stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        megabytes = footprint_mb(process.pid)
        if not megabytes or status == psutil.STATUS_ZOMBIE:
            return None
        helpers = reading(process.children) if self._has_helpers else None
        megabytes += sum(footprint_mb(helper.pid) or 0.0 for helper in helpers or ())
        system = reading(psutil.virtual_memory)
        available_mb = math.inf if system is None else system.available / 2**20
        self.memory_share = megabytes / min(self._limit_mb, megabytes + available_mb)
        if megabytes > 1.02 * self._peak_mb:
            self._peak_mb = megabytes
            self._rises = self._rises + training
        if not training or now - self._published_at < _PUBLISH_SECONDS:
            return None
        age = min(now - self._published_at, max(1e-3, time.time() - (reading(process.create_time) or 0)))
        cpu_percent = 100 * (self.cpu_seconds - self._published_cpu_seconds) / age
        self._published_at = now
        self._published_cpu_seconds = self.cpu_seconds
        return SystemSampled(
            step, round(megabytes, 1), round(cpu_percent, 1), None if system is None else system.percent
        )
