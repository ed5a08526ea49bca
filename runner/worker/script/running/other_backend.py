"""Keras on JAX or MLX: its steps get the pulse and are counted, and nothing else is touched."""

from __future__ import annotations

import inspect
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

from macml.callbacks.events import FitEnded, FitStarted
from macml.callbacks.patching import wrap
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.step_reports import StepReports, scalars
from macml.runner.worker.remedies import cpu_only
from macml.runner.worker.threads import is_main_thread


def install(keras: Any, guard: Guard) -> None:
    """Add a callback to every fit call that beats the pulse and counts the steps."""
    backend = keras.backend.backend()
    if guard.is_checked:
        guard.report_unchecked(
            f"Keras runs on {backend}, and only the steps of TensorFlow and PyTorch can be checked"
        )
    elif backend == "mlx":
        cpu_only.keep_mlx_on_cpu(sys.modules["mlx.core"])
    pulse = guard.link.pulse
    fits = itertools.count()

    class PulseCallback(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            self._fit = next(fits)
            self._step = 0
            epochs = self.params.get("epochs") or 1
            steps = self.params.get("steps")
            total = steps and steps * epochs
            self._reports = StepReports(
                guard.report, self._fit, 0, total, lambda seconds: {"step_seconds": seconds}
            )
            guard.report(FitStarted(self._fit, 0, total, epochs, steps, None, resumable=False))

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            at_an_edge = not batch or batch + 1 >= (self.params.get("steps") or 0)
            pulse.beat(Activity.FIRST_STEP if at_an_edge else Activity.STEP)
            self._first = batch
            self._began = time.monotonic()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            count = max(1, batch - self._first + 1)
            self._step += count
            pulse.beat(Activity.USER_CODE, self._step)
            self._reports.add(count, time.monotonic() - self._began, logs or {})

        def on_train_end(self, logs: Any = None) -> None:
            self._reports.flush()
            guard.report(FitEnded(self._step, scalars(logs), self._fit))

    def fit(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            bound = inspect.signature(stock).bind(*args, **kwargs)
        except TypeError:  # Keras has the words for it.
            return stock(*args, **kwargs)
        theirs = bound.arguments.get("callbacks")
        if is_main_thread() and not isinstance(theirs, keras.callbacks.CallbackList):
            bound.arguments["callbacks"] = [*keras.tree.flatten(theirs or []), PulseCallback()]
        return stock(*bound.args, **bound.kwargs)

    wrap(keras.Model, "fit", fit)
