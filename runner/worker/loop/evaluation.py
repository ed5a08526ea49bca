"""A guarded pass over held-out batches."""

from __future__ import annotations

import functools

import keras

from macml.runner.data.batching.batches import Batches, own_errors
from macml.runner.worker.guard import Guard
from macml.runner.worker.loop.relay import EvaluationRelay, Logs, alone
from macml.runner.worker.tuning import bursts

_keras_evaluate = keras.Model.evaluate  # Taken before `macml-run` can replace it.


class Evaluation:
    def __init__(self, guard: Guard, model: keras.Model, batches: Batches, in_bursts: bool = False) -> None:
        self._guard, self._model, self._batches, self._in_bursts = guard, model, batches, in_bursts
        self._seen = False

    @functools.cached_property
    def _bursts(self) -> bursts.Bursts | None:
        return bursts.bursts_of(self._model, self._batches, training=False) if self._in_bursts else None

    def run(self, callbacks: keras.callbacks.CallbackList | None = None) -> Logs:
        model, batches = self._model, self._batches
        callbacks = callbacks or keras.callbacks.CallbackList([], model=model)
        relay = EvaluationRelay(self._guard.link, callbacks, batches.steps, self._seen)
        self._seen = batches.exact
        if self._bursts is None:
            options = {"callbacks": alone(relay, model), "verbose": 0, "return_dict": True}
            with own_errors(batches):
                return _keras_evaluate(model, batches.dataset(0), **options)
        model.reset_metrics()
        relay.on_test_begin()
        done = 0
        while done != batches.steps:
            relay.on_test_batch_begin(done)
            count, logs = self._bursts.run(0, done, self._bursts.next_count(self._guard.settings))
            done += count
            relay.on_test_batch_end(done - 1, logs)
        relay.on_test_end(logs)
        return logs
