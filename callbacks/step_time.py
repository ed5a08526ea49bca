"""`StepTimeMonitor`: notices steps that turn slow."""

from __future__ import annotations

import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any

import keras

from macml.callbacks.detectors.step_time import (
    LASTING_SECONDS,
    Slowdown,
    Spike,
    StepTimeDetector,
    describe_spike,
    judge_input,
    judge_slowdown,
)
from macml.callbacks.events import FaultSeen, Report, warn
from macml.callbacks.keras_compat import ON_TORCH
from macml.callbacks.measuring.system import MachineLoad

_LISTEN_CALLS = 10
_LISTEN_SECONDS = 1.0


class StepTimeMonitor(keras.callbacks.Callback):
    """Reports spikes and lasting slowdowns, and blames the device only when nothing else explains them.

    Args:
        report: Receives `Notice`, and at most one `FaultSeen` a call of `fit`, `evaluate` or `predict`.
        varying_shapes: Whether batches differ in shape, so that some steps are rightly slower than others.
        lasting_seconds: How long steps must stay slow. Where there are epochs, they must also outlast one.

    Raises:
        ValueError: If `lasting_seconds` is not above 0.

    Example:

    ```python
    import keras
    import numpy as np

    from macml.callbacks import StepTimeMonitor

    x = np.random.default_rng(0).normal(size=(64, 4))
    y = x.sum(axis=1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    events = []
    model.fit(x, y, verbose=0, callbacks=[StepTimeMonitor(lasting_seconds=60, report=events.append)])
    assert events == []  # No step has turned slow.
    ```
    """

    def __init__(
        self, *, report: Report = warn, varying_shapes: bool = False, lasting_seconds: float = LASTING_SECONDS
    ) -> None:
        """Check the settings, and start with no step times."""
        super().__init__()
        if not lasting_seconds > 0:
            raise ValueError(f"lasting_seconds must be above 0, such as 30. Received: {lasting_seconds!r}")
        self._report = report
        self._varying_shapes = varying_shapes
        self._lasting_seconds = lasting_seconds
        self._load = MachineLoad()
        self._listener: InputWait | None = None
        self._fitting = False
        self._last = self._learnt_steps = 0
        self._reset()

    def on_train_begin(self, logs: Any = None) -> None:
        """Start watching a new fit, with no memory of earlier step times."""
        self._fitting = True
        self._reset()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Remember the epoch, to tell later whether a slowdown has outlasted one."""
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Start timing a training step."""
        self._step_begins(batch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Finish timing a training step, and report a spike or a slowdown."""
        self._step_ended(batch)

    def leave_out(self, seconds: float) -> None:
        """Do not count these seconds as part of the step under way, since something else has spent them."""
        self._started += seconds

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Note how many steps an epoch has, and end any profiling of the input pipeline."""
        self._learnt_steps = max(self._learnt_steps, self._last + 1)
        self._finish_input_profile()

    def on_train_end(self, logs: Any = None) -> None:
        """Note that the fit has ended, and end any profiling of the input pipeline."""
        self._fitting = False
        self._finish_input_profile()

    def on_test_begin(self, logs: Any = None) -> None:
        """Start watching a new evaluation or prediction or, inside a fit, only end any profiling."""
        # Validation has its own pace and its own input, and is left out of a fit's.
        if self._fitting:
            self._finish_input_profile()
        else:
            self._reset()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Start timing a step of evaluation or prediction, unless it is a fit's validation."""
        if not self._fitting:
            self._step_begins(batch)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """Finish timing a step of evaluation or prediction, unless it is a fit's validation."""
        if not self._fitting:
            self._step_ended(batch)

    def on_test_end(self, logs: Any = None) -> None:
        """End any profiling of the input pipeline."""
        self._finish_input_profile()

    on_predict_begin = on_test_begin
    on_predict_batch_begin = on_test_batch_begin
    on_predict_batch_end = on_test_batch_end
    on_predict_end = on_test_end

    def _reset(self) -> None:
        """Forget all step times and findings, for a new call of fit, evaluate or predict."""
        self._finish_input_profile()
        self._detector = StepTimeDetector(self._varying_shapes, self._lasting_seconds)
        self._started = time.monotonic()
        self._epoch = self._first = self._last = self._learnt_steps = 0
        self._suspect: Slowdown | None = None
        self._heard: list[float] = []
        self._input_judged = self._faulted = False

    def _step_begins(self, batch: int) -> None:
        """Note when a step starts, and begin to profile the input pipeline if the run is long or has slowed down."""
        # Once in a long run, and whenever it has slowed down, find out how much of a step is input.
        long_run = not self._input_judged and self._detector.seconds > self._lasting_seconds
        if (long_run or self._suspect) and self._listener is None:
            self._listener = InputWait()
            self._heard = []
        self._first = batch
        self._started = time.monotonic()

    def _step_ended(self, batch: int) -> None:
        """Give the step's time to the detector, report a spike, and keep a slowdown until the input has been profiled."""
        now = time.monotonic()
        seconds = now - self._started
        self._last = batch
        if self._listener is not None:
            self._heard.append(seconds)
            if len(self._heard) >= _LISTEN_CALLS or sum(self._heard) >= _LISTEN_SECONDS:
                self._finish_input_profile()
        if self._faulted:
            return
        # One call makes `steps_per_execution` steps.
        steps = max(1, batch - self._first + 1)
        seen = self._detector.add_step_time(
            seconds / steps, self._epochs_done(batch), self._load.others(now), steps
        )
        if isinstance(seen, Spike):
            if batch + 1 < (self._steps_per_epoch() or batch + 2):  # A short last batch is traced anew.
                self._report(describe_spike(seen))
        elif seen is not None:
            self._suspect = seen

    def _steps_per_epoch(self) -> int:
        """Return the number of steps in an epoch, as Keras gives it or as counted, or 0 if it is unknown."""
        return (self.params or {}).get("steps") or self._learnt_steps

    def _epochs_done(self, batch: int) -> float | None:
        """Return the fractional number of epochs done after `batch`, or None outside a fit of several epochs."""
        if not self._fitting or ((self.params or {}).get("epochs") or 1) < 2:
            return None
        steps = self._steps_per_epoch()
        return self._epoch + (batch + 1) / steps if steps else None

    def _finish_input_profile(self) -> None:
        """Stop profiling the input pipeline, and report whether it or the device is to blame for slow steps."""
        if self._listener is None:
            return
        waited = self._listener.stop()
        self._listener = None
        if not self._heard:
            return
        share = None if waited is None else min(1.0, waited / sum(self._heard))
        finding = judge_input(share) if self._suspect is None else judge_slowdown(self._suspect, share)
        self._suspect = None
        self._input_judged = True
        self._faulted = isinstance(finding, FaultSeen)
        if finding is not None:
            self._report(finding)


_PICOSECONDS = 1e12


class InputWait:
    """How long steps wait for their batches, from its making until `stop`.

    Keras fetches a batch inside the step, where no callback can time it, so this asks TensorFlow's profiler. Only
    one can run, so it gives way to the user's.
    """

    def __init__(self) -> None:
        """Start TensorFlow's profiler, unless one is running already."""
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        if ON_TORCH:
            return
        import tensorflow as tf

        with contextlib.suppress(Exception):
            folder = tempfile.TemporaryDirectory(prefix="macml-input-")
            options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=2, device_tracer_level=0)
            tf.profiler.experimental.start(folder.name, options)
            self._folder = folder

    def stop(self) -> float | None:
        """Stop the profiler, and return the seconds spent waiting for batches, or None if they could not be measured."""
        if self._folder is None:
            return 0.0 if ON_TORCH else None  # Under PyTorch, Keras fetches a batch before its step begins.
        import tensorflow as tf

        with contextlib.suppress(Exception), self._folder as folder:
            tf.profiler.experimental.stop()
            return _seconds_waited(next(Path(folder).rglob("*.xplane.pb")))
        return None


def _seconds_waited(profile: Path) -> float:
    """Return the total seconds that a profiler trace shows as spent fetching batches."""
    from tensorflow.core.profiler.protobuf.xplane_pb2 import XSpace

    waits = []
    for plane in XSpace.FromString(profile.read_bytes()).planes:
        fetches = {key for key, kind in plane.event_metadata.items() if "IteratorGetNext" in kind.name}
        for line in plane.lines:
            for event in line.events:
                if event.metadata_id in fetches:
                    start = line.timestamp_ns * 1000 + event.offset_ps
                    waits.append((start, start + event.duration_ps))
    # One fetch shows as several nested events.
    total = reached = 0
    for start, end in sorted(waits):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / _PICOSECONDS
