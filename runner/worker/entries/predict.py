"""The predict job: stream an input through a trained model into a file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from macml.callbacks.events import FitEnded
from macml.runner.data.prediction_input import open_input
from macml.runner.records.trained_run import description_for_predicting
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.prediction_file import PredictionFile
from macml.runner.worker.training.assembly.trained_model import load_trained
from macml.runner.worker.training.loop.predict import GuardedPredict


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Predict every row of the input into the output file, going on from the latest checkpoint if there is one."""
    trained = Path(arguments["run"])
    size = arguments["batch_size"]
    description = description_for_predicting(trained)
    source = open_input(Path(arguments["input"]), description, size, arguments.get("data"))
    stored = checkpoint.load_latest(guard.folder, 0, guard.report)
    state = stored.record if stored is not None else {}
    if state and not (
        state["fingerprint"] == source.fingerprint and PredictionFile.holds(guard.folder, state)
    ):
        state = {}
    output = PredictionFile(guard.folder, Path(arguments["output"]), description, state, source)
    total = None if source.rows is None else math.ceil(source.rows / size)
    model = load_trained(trained, arguments["config"])

    def capture() -> checkpoint.Checkpoint:
        """Flush the output to disk, and return a checkpoint of how far it has come."""
        return checkpoint.Checkpoint(
            {**output.sync(), "step": steps.step, "fingerprint": source.fingerprint}, {}
        )

    predict = GuardedPredict(
        guard, model, step=state.get("step", 0), total=total, batch_size=size, capture=capture
    )
    steps = predict.steps
    for ids, x in source.batches(output.rows):
        output.add(ids, predict(x))
        steps.maybe_check_and_save()
    steps.finish()
    output.publish()
    guard.report(FitEnded(steps.step, {"rows": output.rows, **output.scores()}))
