"""A script's `evaluate` and `predict`: Keras's own, with the pulse, the memory monitor and the parity check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.comparing.comparison import CONFIRMING_BATCHES
from macml.runner.data.batching.foreign import as_batches, is_stream
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard import Guard
from macml.runner.worker.link import Stop


class Inference:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._checked: keras.Model | None = None

    def evaluate(
        self, model: keras.Model, given: dict[str, Any], stock: Callable[[dict[str, Any]], Any]
    ) -> Any:
        self._guard.split_batches(model)
        return self.predict(model, given, stock)

    def predict(
        self, model: keras.Model, given: dict[str, Any], stock: Callable[[dict[str, Any]], Any]
    ) -> Any:
        self._check(model, given)
        if isinstance(given["callbacks"], keras.callbacks.CallbackList):
            return stock({})
        return stock({"callbacks": [*tf.nest.flatten(given["callbacks"] or []), _Watcher(self._guard)]})

    def _check(self, model: keras.Model, given: dict[str, Any]) -> None:
        x, guard = given["x"], self._guard
        if not guard.checks_parity:
            return
        if isinstance(x, Iterator):
            guard.say_once(
                "Calls on a generator are not checked against the CPU, since a look would use it up."
            )
            return

        def samples() -> list[tuple[Any, ...]]:
            first = x.take(CONFIRMING_BATCHES) if isinstance(x, tf.data.Dataset) else x
            size = None if is_stream(x) else given["batch_size"]
            return [
                batch[:1]
                for batch in as_batches(first, batch_size=size, shuffle=False).sample(CONFIRMING_BATCHES)
            ]

        parity = guard.parity_check(model, samples, guard.report, training=False)
        if model is not self._checked or parity.due(None):
            guard.agrees_with_cpu(parity, guard.link.pulse.read().step, training=False)
            self._checked = model


class _Watcher(keras.callbacks.Callback):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # The pace of training says nothing of these batches, so each gets a first step's patience.
        limit_is_set = self._guard.settings.monitor.hang_seconds is not None
        self._guard.link.pulse.beat(Activity.STEP if batch and limit_is_set else Activity.FIRST_STEP)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._guard.link.pulse.beat(Activity.USER_CODE)
        self._guard.memory_monitor(lambda: None).on_test_batch_end(batch)
        if self._guard.link.told_to_stop:
            raise Stop

    on_predict_batch_begin = on_test_batch_begin
    on_predict_batch_end = on_test_batch_end
