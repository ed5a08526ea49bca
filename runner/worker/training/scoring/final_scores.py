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
        self.digest = _digest(self.model)


def final_scores(
    guard: Guard,
    model: keras.Model,
    logs: Mapping[str, Any],
    scored: ScoredWeights,
    splits: Mapping[str, Batches | None],
) -> dict[str, float]:
    """`splits`, by their prefix, are scored again if the best epoch or an average has replaced the weights."""
    if scored.digest == _digest(model):
        return {name: value for name, value in scalars(logs).items() if name not in ("lr", "learning_rate")}
    return scores_on(guard, model, splits)


def scores_on(guard: Guard, model: keras.Model, splits: Mapping[str, Batches | None]) -> dict[str, float]:
    return {
        prefix + name: value
        for prefix, batches in splits.items()
        if batches is not None
        for name, value in scalars(Evaluation(EvalSteps(guard), model, batches).run()).items()
    }


def _digest(model: keras.Model) -> str:
    digest = hashlib.blake2b()
    for weight in model.trainable_weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()
