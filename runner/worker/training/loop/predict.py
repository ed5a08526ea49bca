"""`GuardedPredict`: the loop of a prediction, to which its caller brings one batch after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.events import FitStarted
from macml.runner.records.protocol import Activity
from macml.runner.worker.backends.tensorflow.model_step import ModelStep
from macml.runner.worker.backends.tensorflow.rows import Rows
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps, Steps
from macml.runner.worker.state.checkpoint import Checkpoint

_MOST_SHAPES = 1000


class GuardedPredict:
    """Predicts one batch after another under the guard, and counts each as a step.

    A step is one batch. Once its outputs are in safe keeping, call `steps.maybe_check_and_save`.
    """

    def __init__(
        self,
        guard: Guard,
        model: keras.Model,
        *,
        step: int = 0,
        total: int | None = None,
        batch_size: int | None = None,
        capture: Callable[[], Checkpoint],
    ) -> None:
        """Apply the plan to the model, and tell the guard that a prediction of `total` batches starts at `step`."""
        unfit = guard.prepare_model(model, "predict")
        # A batch of any size can be cut, so one whose size is unknown counts as large.
        started = FitStarted(0, step, total, 1, total, batch_size or 1024, unfit_remedies=unfit)
        self.steps = Steps(guard, started, capture=capture, trains=False)
        self._predict = Predictions(self.steps, model)
        self.confirm = self._predict.confirm

    def __call__(self, x: Any) -> Any:
        """Return the model's outputs for one batch, and count it as a step."""
        outputs = self._predict(x)
        self.steps.count_steps({})
        return outputs


class Predictions:
    """A model's outputs for one batch after another, as NumPy arrays."""

    def __init__(self, steps: EvalSteps, model: keras.Model) -> None:
        """Prepare the model's prediction function to run under the guard."""
        self._steps = steps
        self._function = compiled_predict(model)
        self._step = ModelStep(steps.guard, model, "predict", self._function)
        self._rows = Rows(steps.guard, compiled_predict(model))
        self._shapes: set[Any] = set()

    def __call__(self, x: Any) -> Any:
        """Compute the outputs for one batch under the guard, and keep its rows for a later check."""
        shape = tuple(np.shape(array) for array in tf.nest.flatten(x))
        activity = Activity.STEP if shape in self._shapes else Activity.FIRST_STEP
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shape)
        outputs = self._steps.run_step(lambda: self._outputs(x), activity)
        self._rows.add(x, outputs)
        return outputs

    def confirm(self) -> None:
        """Check the answers so far against the CPU. Call it before answers leave that cannot be taken back."""
        self._rows.confirm()
        if not self._rows.are_independent:
            self._steps.guard.checks.verify()

    def _outputs(self, x: Any) -> Any:
        """Return the model's outputs for a batch as NumPy arrays, computed in micro-batches if the plan says so."""
        parts = in_parts(x, self._steps.guard.plan.micro_batches)
        outputs = [tf.nest.map_structure(np.asarray, self._on_part(part)) for part in parts]
        return (
            outputs[0] if len(outputs) == 1 else tf.nest.map_structure(lambda *a: np.concatenate(a), *outputs)
        )

    def _on_part(self, x: Any) -> Any:
        """Run the model's prediction step on one micro-batch, through the engine of the plan."""
        return self._step.on_batches([(x,)], None, lambda: self._function(x))


def compiled_predict(model: keras.Model) -> Callable[[Any], Any]:
    """Return the model's `predict_step` as a graph function of one batch.

    `model.predict` builds a data pipeline on every call, which costs a hundred times a small batch.
    """

    def on_batch(x: Any) -> Any:
        """Return the model's outputs for one batch of inputs."""
        return model.predict_step((x,))

    return tf.function(on_batch, reduce_retracing=True)


def in_parts(batch: Any, parts: int) -> list[Any]:
    """Cut a nest of NumPy arrays along its rows into at most `parts` smaller batches."""
    if parts == 1:
        return [batch]
    rows = len(tf.nest.flatten(batch)[0])
    size = math.ceil(rows / parts)
    return [tf.nest.map_structure(lambda a, at=at: a[at : at + size], batch) for at in range(0, rows, size)]
