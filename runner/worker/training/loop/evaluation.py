"""A guarded pass over held-out batches."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.runner.data.batching.batches import Batches, own_errors
from macml.runner.worker.guard.keras_step import Logs, keras_step, plain
from macml.runner.worker.guard.steps import Passes, activity_of
from macml.runner.worker.remedies.tuning import bursts
from macml.runner.worker.remedies.tuning.gpu_bursts import bursts_under


class Evaluation:
    def __init__(self, passes: Passes, model: keras.Model, batches: Batches, in_bursts: bool = False) -> None:
        self._passes, self._model, self._batches, self._in_bursts = passes, model, batches, in_bursts
        passes.guard.adopt(model, "test")
        self._step = keras_step(passes.guard, model, "test")
        self._seen = False

    @functools.cached_property
    def _bursts(self) -> bursts.Bursts | None:
        batches = self._batches if self._in_bursts else None
        return bursts_under(self._passes.guard, self._model, batches, training=False)

    def run(self, callbacks: keras.callbacks.CallbackList | None = None) -> Logs:
        model, batches = self._model, self._batches
        callbacks = callbacks or keras.callbacks.CallbackList([], model=model)
        source = None if self._bursts else iter(batches.dataset(0))
        model.reset_metrics()
        callbacks.on_test_begin()
        done, logs = 0, Logs()
        with own_errors(batches):
            while done != batches.steps:
                callbacks.on_test_batch_begin(done)
                activity = activity_of(done, 0, batches.steps, self._seen)
                step = functools.partial(self._next, source, done)
                try:
                    count, logs = self._passes.compute(step, activity, eager=self._step.is_eager)
                except (StopIteration, tf.errors.OutOfRangeError):
                    break
                done += count
                callbacks.on_test_batch_end(done - 1, logs)
                self._passes.after_aside()
        self._seen = batches.exact
        callbacks.on_test_end(logs)
        return logs

    def _next(self, source: Any, done: int) -> tuple[int, Logs]:
        if self._bursts is not None:
            return self._bursts.run(0, done, self._bursts.next_count(self._passes.guard.settings))
        stride, steps = keras_compat.steps_per_execution(self._model), self._batches.steps
        count = stride if steps is None else min(stride, steps - done)
        return count, dict(sorted(plain(self._step.up_to(count, source)).items()))
