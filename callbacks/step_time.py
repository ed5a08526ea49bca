"""`StepTimeMonitor`: notices steps that turn slow."""

from __future__ import annotations

import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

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
from macml.callbacks.measuring.system import MachineLoad

_LISTEN_CALLS, _LISTEN_SECONDS = 10, 1.0


class StepTimeMonitor(keras.callbacks.Callback):
    """Reports spikes and lasting slowdowns, and blames the device only when nothing else explains them.

    Args:
        report: Receives `Notice`, and at most one `FaultSeen` a call of `fit`, `evaluate` or `predict`.
        varying_shapes: Whether batches differ in shape, so that some steps are rightly slower than others.
        lasting_seconds: How long steps must stay slow. Where there are epochs, they must also outlast one.
    """

    def __init__(
        self, *, report: Report = warn, varying_shapes: bool = False, lasting_seconds: float = LASTING_SECONDS
    ) -> None:
        super().__init__()
        if not lasting_seconds > 0:
            raise ValueError(f"lasting_seconds must be above 0, such as 30. Received: {lasting_seconds!r}")
        self._report = report
        self._varying_shapes, self._lasting_seconds = varying_shapes, lasting_seconds
        self._load = MachineLoad()
        self._listener: InputWait | None = None
        self._fitting = False
        self._last = self._learnt_steps = 0
        self._begin()

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting = True
        self._begin()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step_begins(batch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._step_ended(batch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._learnt_steps = max(self._learnt_steps, self._last + 1)
        self._stop_listening()

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False
        self._stop_listening()

    def on_test_begin(self, logs: Any = None) -> None:
        # Validation has its own pace and its own input, and is left out of a fit's.
        if self._fitting:
            self._stop_listening()
        else:
            self._begin()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._fitting:
            self._step_begins(batch)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._fitting:
            self._step_ended(batch)

    def on_test_end(self, logs: Any = None) -> None:
        self._stop_listening()

    on_predict_begin = on_test_begin
    on_predict_batch_begin = on_test_batch_begin
    on_predict_batch_end = on_test_batch_end
    on_predict_end = on_test_end

    def _begin(self) -> None:
        self._stop_listening()
        self._detector = StepTimeDetector(self._varying_shapes, self._lasting_seconds)
        self._started = time.monotonic()
        self._epoch = self._first = self._last = self._learnt_steps = 0
        self._suspect: Slowdown | None = None
        self._heard: list[float] = []
        self._input_judged = self._faulted = False

    def _step_begins(self, batch: int) -> None:
        # Once in a long run, and whenever it has slowed down, find out how much of a step is input.
        long_run = not self._input_judged and self._detector.seconds > self._lasting_seconds
        if (long_run or self._suspect) and self._listener is None:
            self._listener, self._heard = InputWait(), []
        self._first, self._started = batch, time.monotonic()

    def _step_ended(self, batch: int) -> None:
        now = time.monotonic()
        seconds, self._last = now - self._started, batch
        if self._listener is not None:
            self._heard.append(seconds)
            if len(self._heard) >= _LISTEN_CALLS or sum(self._heard) >= _LISTEN_SECONDS:
                self._stop_listening()
        if self._faulted:
            return
        # One call makes `steps_per_execution` steps.
        steps = max(1, batch - self._first + 1)
        seen = self._detector.saw(seconds / steps, self._epochs_done(batch), self._load.others(now), steps)
        if isinstance(seen, Spike):
            if batch + 1 < (self._steps() or batch + 2):  # A short last batch is traced anew.
                self._report(describe_spike(seen))
        elif seen is not None:
            self._suspect = seen

    def _steps(self) -> int:
        return (self.params or {}).get("steps") or self._learnt_steps

    def _epochs_done(self, batch: int) -> float | None:
        if not self._fitting or ((self.params or {}).get("epochs") or 1) < 2:
            return None
        steps = self._steps()
        return self._epoch + (batch + 1) / steps if steps else None

    def _stop_listening(self) -> None:
        if self._listener is None:
            return
        waited, self._listener = self._listener.stop(), None
        if not self._heard:
            return
        share = None if waited is None else min(1.0, waited / sum(self._heard))
        finding = judge_input(share) if self._suspect is None else judge_slowdown(self._suspect, share)
        self._suspect, self._input_judged = None, True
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
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        with contextlib.suppress(Exception):
            folder = tempfile.TemporaryDirectory(prefix="macml-input-")
            options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=2, device_tracer_level=0)
            tf.profiler.experimental.start(folder.name, options)
            self._folder = folder

    def stop(self) -> float | None:
        """The seconds spent waiting, if they could be measured."""
        if self._folder is None:
            return None
        with contextlib.suppress(Exception), self._folder as folder:
            tf.profiler.experimental.stop()
            return _seconds_waited(next(Path(folder).rglob("*.xplane.pb")))
        return None


def _seconds_waited(profile: Path) -> float:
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
