"""`GuardedPredict`: the one path into a model's predictions."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import MemoryMonitor, ParityCheck
from macml.callbacks.comparing.comparison import CONFIRMING_BATCHES
from macml.callbacks.events import (
    DeviceTimed,
    Event,
    FaultKind,
    FaultSeen,
    FitStarted,
    StepsEnded,
)
from macml.callbacks.twin import cpu_twin
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard import Guard

_SEND_SECONDS = 0.25


class GuardedPredict:
    """Call it on one batch after another. A step is one batch."""

    def __init__(
        self,
        guard: Guard,
        model: keras.Model,
        *,
        step: int = 0,
        total: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._guard, self._model, self._total = guard, model, total
        self.step = self._sent_step = step
        self.trusted = True
        """Whether the parity check has vouched for every output so far."""
        self._function = compiled_predict(model)
        model.jit_compile = False  # That function has no XLA, and the parity check runs as the model says.
        self._samples: list[tuple[Any]] = []
        self._shapes: set[Any] = set()
        self._seconds, self._sent_at, self._warm = 0.0, 0.0, True
        self._memory = MemoryMonitor(
            guard.settings.monitor.memory_limit_mb, self._steps_left, report=self._report
        )
        self._parity: ParityCheck | None = None
        if guard.checks_parity:
            self._parity = ParityCheck(lambda: self._samples, report=guard.report)
            self._parity.set_model(model)
        unfit = guard.adopt(model, training=False)
        guard.link.pulse.beat(Activity.USER_CODE, step)
        # A batch of any size can be cut, so one whose size is unknown counts as large.
        guard.report(FitStarted(0, step, total, 1, total, batch_size or 1024, unfit_remedies=unfit))

    @property
    def checks(self) -> bool:
        return self._parity is not None

    def look_ahead(self, batches: list[Any]) -> None:
        """Offer further batches, on which the parity check can confirm a mismatch."""
        self._samples = [
            (in_parts(x, self._guard.plan.micro_batches)[0],) for x in batches[:CONFIRMING_BATCHES]
        ]

    def __call__(self, x: Any) -> Any:
        parts, pulse = in_parts(x, self._guard.plan.micro_batches), self._guard.link.pulse
        self._samples = self._samples or [(parts[0],)]
        if self._parity is not None and not self._shapes:
            self.check()
        shape = tuple(np.shape(array) for array in tf.nest.flatten(x))
        known = shape in self._shapes
        if len(self._shapes) < 1000:
            self._shapes.add(shape)
        pulse.beat(Activity.STEP if known else Activity.FIRST_STEP)
        began = time.monotonic()
        outputs = [tf.nest.map_structure(np.asarray, self._function(part)) for part in parts]
        self._seconds += time.monotonic() - began
        self.step += 1
        self.trusted, self._warm = self._parity is None, self._warm and known
        pulse.beat(Activity.USER_CODE, self.step)
        if not known or began - self._sent_at > _SEND_SECONDS:
            self.flush()
        self._memory.on_predict_batch_end(self.step)
        if self._parity is not None and self._parity.due(None):
            self.check()
        return (
            outputs[0] if len(outputs) == 1 else tf.nest.map_structure(lambda *a: np.concatenate(a), *outputs)
        )

    def check(self) -> None:
        if self._parity is not None and self._samples:
            self.trusted = self._guard.agrees_with_cpu(
                self._parity, self.step, training=False, is_first=not self.step
            )

    def flush(self) -> None:
        if count := self.step - self._sent_step:
            self._guard.report(StepsEnded(self._sent_step, count, self._seconds, {}, warm=self._warm))
            self._sent_step, self._seconds, self._sent_at, self._warm = self.step, 0.0, time.monotonic(), True

    def _steps_left(self) -> int | None:
        return None if self._total is None else self._total - self.step

    def _report(self, event: Event) -> None:
        if isinstance(event, FaultSeen):
            self.flush()
            if event.fault.kind is FaultKind.LEAK and self._guard.on_gpu and self._guard.assignment.race:
                self._time_the_cpu()
        self._guard.report(event)

    def _time_the_cpu(self) -> None:
        """So that the ladder can tell whether recycling still beats it."""
        with contextlib.suppress(Exception), tf.device("/CPU:0"):
            function = compiled_predict(cpu_twin(self._model))
            function(self._samples[0][0])
            began = time.monotonic()
            function(self._samples[0][0])
            self._guard.report(
                DeviceTimed("cpu", "step", (time.monotonic() - began) * self._guard.plan.micro_batches)
            )


def compiled_predict(model: keras.Model) -> Callable[[Any], Any]:
    """`model.predict` builds a data pipeline on every call, which costs a hundred times a small batch."""

    def on_batch(x: Any) -> Any:
        return model.predict_step((x,))

    return tf.function(on_batch, reduce_retracing=True)


def in_parts(batch: Any, parts: int) -> list[Any]:
    """A nest of NumPy arrays, cut along its rows."""
    if parts == 1:
        return [batch]
    rows = len(tf.nest.flatten(batch)[0])
    size = -(-rows // parts)
    return [tf.nest.map_structure(lambda a, at=at: a[at : at + size], batch) for at in range(0, rows, size)]
