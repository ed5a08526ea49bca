"""The predict job: stream an input through a trained model into a file."""

from __future__ import annotations

import itertools
import json
import time
from pathlib import Path
from typing import Any

from macml.callbacks.comparing.comparison import CONFIRMING_BATCHES
from macml.callbacks.events import CheckpointSaved, FitEnded
from macml.runner.data.predicting.prediction_input import open_input
from macml.runner.records import file_names
from macml.runner.worker.assembly.trained_model import load_trained
from macml.runner.worker.guard import Guard
from macml.runner.worker.link import Stop
from macml.runner.worker.loop.predict import GuardedPredict
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.prediction_file import PredictionFile


def run(arguments: dict[str, Any], guard: Guard) -> None:
    trained, size = Path(arguments["run"]), arguments["batch_size"]
    description = json.loads((trained / file_names.INPUTS).read_text(encoding="utf-8"))
    source = open_input(Path(arguments["input"]), description, size, arguments.get("data"))
    stored = checkpoint.load_latest(guard.folder, 0, guard.report)
    state = stored.record if stored is not None else {}
    if state and not (
        state["fingerprint"] == source.fingerprint and PredictionFile.holds(guard.folder, state)
    ):
        state = {}
    output = PredictionFile(guard.folder, Path(arguments["output"]), description, state, source)
    total = None if source.rows is None else -(-source.rows // size)
    model = load_trained(trained, arguments["config"])
    predict = GuardedPredict(guard, model, step=state.get("step", 0), total=total, batch_size=size)
    every, after_fault = guard.settings.checkpoint.every_seconds, guard.assignment.after_fault
    interval = checkpoint.Interval(every, after_fault, 0, time.monotonic())

    def save() -> None:
        began = time.monotonic()
        predict.flush()
        record = {**output.sync(), "step": predict.step, "fingerprint": source.fingerprint}
        checkpoint.save(checkpoint.Checkpoint(record, {}), guard.folder, 0, predict.step)
        interval.saved(time.monotonic(), time.monotonic() - began)
        guard.report(CheckpointSaved(predict.step, time.monotonic() - began, predict.trusted))

    batches = source.batches(output.rows)
    ahead = list(itertools.islice(batches, CONFIRMING_BATCHES))
    predict.look_ahead([x for _, x in ahead])
    for ids, x in itertools.chain(ahead, batches):
        output.add(ids, predict(x))
        if guard.link.told_to_stop:
            save()
            raise Stop
        if time.monotonic() >= interval.due_at or (predict.checks and predict.trusted):
            save()
    predict.check()
    save()
    output.publish()
    guard.report(FitEnded(predict.step, {"rows": output.rows, **output.scores()}))
