"""The config job: assemble what the config names, fit it, score it and export it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import keras

from macml.callbacks.events import DataLoaded, FitEnded, Notice
from macml.runner.data.batches import Batches
from macml.runner.files import write_json
from macml.runner.worker import fused_batch_norm
from macml.runner.worker.assembly import Assembly, assemble
from macml.runner.worker.confusion import confusion
from macml.runner.worker.evaluation import Evaluation
from macml.runner.worker.export import export
from macml.runner.worker.fit import FitCall, guarded_fit
from macml.runner.worker.guard import Guard
from macml.runner.worker.keep_best import KeepBest
from macml.runner.worker.progress import scalars


def run(config: dict[str, Any], guard: Guard) -> None:
    if not guard.on_gpu:
        fused_batch_norm.install()
    parts = assemble(config)
    model, settings = parts.model, config["train"]
    if not settings["score_test"]:
        parts = dataclasses.replace(parts, test=None)
    guard.report(DataLoaded(parts.data_name, parts.fingerprint, parts.train.examples))
    callbacks = list(parts.callbacks)
    if settings["keep"] == "best":
        callbacks.append(
            KeepBest(settings["monitor"] or ("loss" if parts.validation is None else "val_loss"))
        )
    scored = _ScoredWeights()
    call = FitCall(
        parts.train,
        settings["epochs"],
        parts.fingerprint,
        parts.validation,
        [scored, *callbacks],
        allows_bursts=settings["steps_per_execution"] is None,
    )
    end = guarded_fit(guard, model, call)

    metrics = {
        name: value for name, value in scalars(end.logs).items() if name not in ("lr", "learning_rate")
    }
    splits: Sequence[tuple[str, Batches | None]] = [("test_", parts.test)]
    if scored.digest != _digest(model):
        # The best epoch or an average has replaced the weights that the last epoch scored.
        splits = [("", parts.train), ("val_", parts.validation), *splits]
    for prefix, batches in splits:
        if batches is not None:
            scores = scalars(Evaluation(guard, model, batches).run())
            metrics |= {prefix + name: value for name, value in scores.items()}
    guard.report(FitEnded(end.step, metrics))
    write_json(guard.folder / "inputs.json", {"format": 1, **parts.description})
    export(guard, model, {"confusion": _confusion(guard, parts)})


def _confusion(guard: Guard, parts: Assembly) -> dict[str, Any] | None:
    split, batches = ("test", parts.test) if parts.test else ("validation", parts.validation)
    try:
        return confusion(guard, parts.model, batches, split, parts.description) if batches else None
    except Exception as error:  # It only adorns the report, so it must not fail a finished training.
        guard.report(Notice(f"The report has no confusion matrix: {str(error).strip()[:200]}"))
        return None


def _digest(model: keras.Model) -> str:
    digest = hashlib.blake2b()
    for weight in model.trainable_weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


class _ScoredWeights(keras.callbacks.Callback):
    """Notes the weights as they were at the last validation."""

    digest = ""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.digest = _digest(self.model)
