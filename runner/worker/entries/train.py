"""The config job: assemble what the config names, fit it, score it and export it."""

from __future__ import annotations

import dataclasses
from typing import Any

from macml.callbacks.events import DataLoaded, FitEnded, Notice
from macml.runner.records import file_names
from macml.runner.records.files import write_json
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.state.export import TrainingData, export
from macml.runner.worker.training.assembly.assembling import Assembly, assemble
from macml.runner.worker.training.assembly.former_encoding import with_former_encoding
from macml.runner.worker.training.loop.fit import FitArguments, guarded_fit
from macml.runner.worker.training.scoring.against_baselines import report_baselines
from macml.runner.worker.training.scoring.final_scores import ScoredWeights, final_scores, scores_on
from macml.runner.worker.training.scoring.held_out import write_held_out
from macml.runner.worker.training.scoring.keep_best import KeepBest


def run(config: dict[str, Any], guard: Guard) -> None:
    """Run a config job: assemble the model, fit it, score it, and export it with its `inputs.json`."""
    parts = assemble(with_former_encoding(config, guard.folder))
    model = parts.model
    settings = config["train"]
    if not settings["score_test"]:
        parts = dataclasses.replace(parts, test=None)
    guard.report(DataLoaded(parts.data_name, parts.fingerprint, parts.train.examples))
    callbacks = list(parts.callbacks)
    if settings["keep"] == "best":
        monitor = settings["monitor"] or ("loss" if parts.validation is None else "val_loss")
        callbacks.append(KeepBest(monitor, settings.get("direction", "auto")))
    scored = ScoredWeights()
    adaptive = settings["steps_per_execution"] is None
    call = FitArguments(
        parts.train,
        settings["epochs"],
        parts.fingerprint,
        parts.validation,
        callbacks,
        allows_bursts=adaptive,
    )
    end = guarded_fit(guard, model, call, also=[scored])
    metrics = final_scores(guard, model, end.logs, scored, {"": parts.train, "val_": parts.validation})
    metrics |= scores_on(guard, model, {"test_": parts.test})
    _answer_the_held_out(guard, parts, config)
    guard.checks.verify()
    guard.report(FitEnded(end.step, metrics))
    report_baselines(guard, parts, metrics, end.step, config)
    write_json(guard.folder / file_names.INPUTS, {"format": 1, **parts.description})
    sizes = [part.examples for part in (parts.train, parts.validation, parts.test) if part and part.examples]
    data = TrainingData(lambda: next(iter(parts.train.dataset(0)))[0], sizes)
    export(guard.folder, guard.report, model, data)


def _answer_the_held_out(guard: Guard, parts: Assembly, config: dict[str, Any]) -> None:
    """Write the model's answers for the held-out examples, and turn any error into a notice."""
    fold = config["data"]["fold"] if config["data"].get("folds") else None
    try:
        write_held_out(guard, parts, fold, config["seed"])
    except Exception as error:  # The scores stand without them, so this must not fail a finished training.
        cause = str(error).strip().partition(". ")[0][:200]
        guard.report(Notice(f"The held-out examples could not all be predicted and reviewed: {cause}"))
