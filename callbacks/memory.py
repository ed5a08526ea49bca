"""`MemoryMonitor`: notices a leak, and says when memory will run out."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any

import keras

from macml.callbacks.detectors.memory import MemoryDetector
from macml.callbacks.events import DeviceMemorySampled, Report, warn
from macml.callbacks.keras_compat import gpu_memory_in_use
from macml.callbacks.measuring.footprint import default_limit_mb, footprint_mb

_LONGEST_REST_SECONDS = 0.25
_FASTEST_MB_A_SECOND = 50_000
_DEVICE_EVERY_SECONDS = 5.0


class MemoryMonitor(keras.callbacks.Callback):
    """Watches the process's memory: `phys_footprint` on macOS, resident and swapped pages on Linux.

    Keep one instance for a loop of `predict` calls, and it follows the trend across them.

    Args:
        limit_mb: What the process may hold. By default three quarters of the machine's memory.
        steps_left: Returns the steps that the run has yet to make, or None if unknown. By default it is
            worked out from the arguments of `fit`.
        report: Receives a `Notice` once a trend is forecast to reach the limit, `FaultSeen` once waiting
            longer is unsafe, and `DeviceMemorySampled`.

    Raises:
        ValueError: If `limit_mb` is not above 0.

    Example:

    ```python
    import keras
    import numpy as np

    from macml.callbacks import MemoryMonitor

    x = np.random.default_rng(0).normal(size=(64, 4))
    y = x.sum(axis=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    events = []
    model.fit(x, y, verbose=0, callbacks=[MemoryMonitor(limit_mb=1, report=events.append)])
    assert any("of the 1 MB allowed" in str(event) for event in events)
    ```
    """

    def __init__(
        self,
        limit_mb: float | None = None,
        steps_left: Callable[[], int | None] | None = None,
        *,
        report: Report = warn,
    ) -> None:
        """Check the limit, and set up the leak detector with no samples."""
        super().__init__()
        if limit_mb is not None and not limit_mb > 0:
            raise ValueError(f"limit_mb must be above 0, or None for the default. Received: {limit_mb!r}")
        self._detector = MemoryDetector(limit_mb or default_limit_mb(), enforced=limit_mb is not None)
        self._steps_left = steps_left or self._steps_left_in_fit
        self._report = report
        self.helpers: list[int] = []
        """Other processes that work for this one, whose memory counts as its own."""
        self._fitting = False
        self._batches = self._steps = self._step = self._epoch = self._first = 0
        self._megabytes = self._next_sample = self._next_device_sample = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        """Note that a fit has begun, and count its steps from 0."""
        self._fitting = True
        self._step = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Remember the epoch, from which the step is worked out."""
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Remember the first batch of this call, since one call may make several steps."""
        self._first = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Count the steps just made, and sample memory if a sample is due."""
        count = max(1, batch - self._first + 1)
        steps = (self.params or {}).get("steps")
        self._step = self._epoch * steps + min(batch + 1, steps) if steps else self._step + count
        self._batch_ended(count)

    def on_train_end(self, logs: Any = None) -> None:
        """Note that the fit has ended."""
        self._fitting = False

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """Count a batch of evaluation or prediction, and sample memory if a sample is due."""
        # Validation can leak too, but makes no steps.
        steps = 0 if self._fitting else 1
        self._step += steps
        self._batch_ended(steps)

    on_predict_batch_end = on_test_batch_end

    def _batch_ended(self, steps: int) -> None:
        """Count a batch of `steps` steps, and sample the process's and the GPU's memory if each is due."""
        self._batches += 1
        self._steps += steps
        now = time.monotonic()
        if now >= self._next_sample:
            self._sample(now)
        if now >= self._next_device_sample:
            self._sample_device(now)

    def _sample(self, now: float) -> None:
        """Measure the process's memory, schedule the next sample, and report what the leak detector finds."""
        megabytes = footprint_mb(os.getpid())
        if megabytes is None:
            self._next_sample = now + _LONGEST_REST_SECONDS
            return
        megabytes += sum(footprint_mb(pid) or 0.0 for pid in self.helpers)
        # Rest only while memory stands still, and never so long that the room could be used up meanwhile.
        room = abs(self._detector.limit_mb - megabytes)
        is_growing = megabytes > self._megabytes + 1
        rest = 0.0 if is_growing else min(_LONGEST_REST_SECONDS, room / _FASTEST_MB_A_SECOND)
        self._megabytes = megabytes
        self._next_sample = now + rest
        steps_a_batch = max(1, self._steps) / self._batches
        left = self._steps_left()
        batches_left = None if left is None else left / steps_a_batch
        if finding := self._detector.add_sample(
            self._batches, megabytes, batches_left, self._step, steps_a_batch
        ):
            self._report(finding)

    def _sample_device(self, now: float) -> None:
        """Report how much GPU memory is in use, or stop asking if there is no GPU that keeps count."""
        current = gpu_memory_in_use()
        if current is None:
            self._next_device_sample = math.inf
            return
        self._next_device_sample = now + _DEVICE_EVERY_SECONDS
        if current:
            self._report(DeviceMemorySampled(self._step, current / (1 << 20)))

    def _steps_left_in_fit(self) -> int | None:
        """Return how many steps the running fit has yet to make, or None if that is unknown."""
        # One `predict` call may be one of many, so only `fit` knows its end.
        epochs = (self.params or {}).get("epochs")
        steps = (self.params or {}).get("steps")
        return max(0, epochs * steps - self._step) if self._fitting and epochs and steps else None
