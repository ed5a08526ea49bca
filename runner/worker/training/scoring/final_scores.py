"""The metrics of the weights that a fit call leaves behind, which are not always those of its last epoch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import keras

from macml.runner.data.batching.batches import Batches
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.training.loop.evaluation import Evaluation


class ScoredWeights(keras.callbacks.Callback):
    """Notes the weights as they were at the last validation."""

    digest = ""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Keep a digest of the weights that this epoch's metrics belong to."""
        self.digest = _digest(self.model)


def final_scores(
    guard: Guard,
    model: keras.Model,
    logs: Mapping[str, Any],
    scored: ScoredWeights,
    splits: Mapping[str, Batches | None],
) -> dict[str, float]:
    """Return the metrics of the model's present weights: the last `logs` if they are unchanged, or else a new
    evaluation.

    `splits`, by their prefix, are scored again if the best epoch or an average has replaced the weights.
    """
    if scored.digest == _digest(model):
        return {name: value for name, value in scalars(logs).items() if name not in ("lr", "learning_rate")}
    return scores_on(guard, model, splits)


def scores_on(guard: Guard, model: keras.Model, splits: Mapping[str, Batches | None]) -> dict[str, float]:
    """Evaluate the model on each split, and return all the metrics, each under its split's prefix."""
    return {
        prefix + name: value
        for prefix, batches in splits.items()
        if batches is not None
        for name, value in scalars(Evaluation(EvalSteps(guard), model, batches).run()).items()
    }


def _digest(model: keras.Model) -> str:
    """Return a hash of the model's trainable weights."""
    digest = hashlib.blake2b()
    for weight in model.trainable_weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()
