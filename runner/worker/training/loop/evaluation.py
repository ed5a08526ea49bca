"""A guarded pass over held-out batches."""

from __future__ import annotations

import functools

import keras
import tensorflow as tf

from macml.runner.data.batching.batches import Batches, raising_source_errors
from macml.runner.worker.backends.step_function import Logs
from macml.runner.worker.backends.tensorflow.model_step import OwnPass
from macml.runner.worker.guard.steps import EvalSteps, choose_activity


class Evaluation:
    """Evaluates a model on held-out batches, under the guard."""

    def __init__(
        self, steps: EvalSteps, model: keras.Model, batches: Batches, in_bursts: bool = False
    ) -> None:
        """Apply the plan to the model's evaluation step, and prepare a pass over the batches."""
        self._steps = steps
        self._model = model
        self._batches = batches
        steps.guard.prepare_model(model, "test")
        self._step = OwnPass(steps.guard, model, "test", batches, in_bursts)
        self._seen = False

    def run(self, callbacks: keras.callbacks.CallbackList | None = None) -> Logs:
        """Evaluate the model on all the batches, calling the callbacks' test hooks, and return the final metrics."""
        model = self._model
        batches = self._batches
        callbacks = callbacks or keras.callbacks.CallbackList([], model=model)
        self._step.begin(0)
        model.reset_metrics()
        callbacks.on_test_begin()
        done = 0
        logs = Logs()
        with raising_source_errors(batches):
            while done != batches.steps:
                callbacks.on_test_batch_begin(done)
                activity = choose_activity(done, 0, batches.steps, self._seen)
                step = functools.partial(self._step.advance, done)
                try:
                    count, logs = self._steps.run_step(step, activity, eager=self._step.is_eager)
                except (StopIteration, tf.errors.OutOfRangeError):
                    break
                done += count
                callbacks.on_test_batch_end(done - 1, logs)
                self._steps.after_eval_step()
        self._seen = batches.exact
        callbacks.on_test_end(logs)
        return logs
