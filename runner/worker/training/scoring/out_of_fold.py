"""What a fold's model says of the rows that it never saw."""

from __future__ import annotations

import csv
from typing import Any

import numpy as np

from macml.runner.codec import outputs as prediction_output
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.spreadsheet import as_text_cell
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.training.assembly.assembling import Assembly
from macml.runner.worker.training.loop.predict import Predictions


def write_out_of_fold(guard: Guard, parts: Assembly, fold: int, seed: int) -> None:
    batches, description = parts.validation, parts.description
    assert isinstance(batches, ArrayBatches)  # No other data can be cut into folds.
    names, truth = _truth(batches, description)
    first, *predicted = prediction_output.columns(description, as_text_cell)
    predict, done = Predictions(EvalSteps(guard), parts.model), 0
    with (
        replacing(guard.folder / file_names.OUT_OF_FOLD) as scratch,
        scratch.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([first, "fold", "seed", *names, *predicted])
        for x, *_ in batches.dataset(0).as_numpy_iterator():
            rows = batches.rows[done : done + batches.batch_size]
            ids = [str(row if parts.ids is None else parts.ids[row]) for row in rows]
            for own, *answer in prediction_output.rows(ids, predict(x), description, as_text_cell):
                writer.writerow([own, fold, seed, *truth[done], *answer])
                done += 1
        guard.checks.verify()


def _truth(batches: ArrayBatches, description: dict[str, Any]) -> tuple[list[str], np.ndarray]:
    """The names of the columns of true answers, and their cells. Only a single, flat target has any."""
    y = batches.columns[1] if len(batches.columns) > 1 else None
    if isinstance(y, np.ndarray) and y.ndim == 1 and description.get("classes"):
        classes = np.array([as_text_cell(name) for name in description["classes"]], object)
        return ["true_class"], classes[y[batches.rows], None]
    if isinstance(y, np.ndarray) and y.ndim == 2 and description.get("targets"):
        return [f"true_{name}" for name in description["targets"]], y[batches.rows].astype(str)
    return [], np.empty((len(batches.rows), 0))
