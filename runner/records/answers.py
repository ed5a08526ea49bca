"""Reads `validation.csv` back: the model's answers for the held-out examples, beside the truth."""

from __future__ import annotations

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from macml.runner.records import file_names
from macml.runner.records.spreadsheet import as_text_cell

_BEFORE_THE_TRUTH = 3
_SMALLEST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Answers:
    """A run's answers for its validation examples, beside the truth."""

    ids: pa.Array
    names: list[str]
    """The names of the classes, or of the targets."""
    truth: np.ndarray
    """Class numbers, or a column of values for each target."""
    predicted: np.ndarray
    probabilities: np.ndarray | None = None
    """A column for each class, unless there were too many to store."""
    are_labels: bool = False
    """The targets are 0 or 1, and what is predicted is the probability of each."""

    @property
    def classifies(self) -> bool:
        """Return whether each example has one class, and not values or several labels."""
        return self.truth.ndim == 1

    def errors(self, metric: str) -> np.ndarray:
        """Return each example's error: its share in `metric` if that is the accuracy or `mae`, and otherwise
        in the usual loss.
        """
        if self.are_labels and metric.endswith("accuracy"):
            return ((self.predicted > 0.5) != self.truth).mean(axis=1)
        if self.are_labels:
            right = np.where(self.truth, self.predicted, 1 - self.predicted)
            return -np.log(right.clip(_SMALLEST_PROBABILITY)).mean(axis=1)
        if not self.classifies:
            return (np.abs if metric.endswith("mae") else np.square)(self.predicted - self.truth).mean(axis=1)
        if self.probabilities is None or metric.endswith("accuracy"):
            return (self.predicted != self.truth).astype(float)
        return -np.log(self.probabilities[np.arange(len(self.truth)), self.truth].clip(_SMALLEST_PROBABILITY))


def read_answers(folder: Path) -> Answers | None:
    """Read a run's `validation.csv`.

    Return None unless it has answers, all of them numbers, for a single, flat target.
    """
    path = folder / file_names.VALIDATION
    inputs = folder / file_names.INPUTS
    if not (path.is_file() and inputs.is_file()):
        return None
    description = json.loads(inputs.read_text(encoding="utf-8"))
    classes = description.get("classes")
    targets = description.get("targets")
    with path.open(newline="", encoding="utf-8") as file:
        header = next(csv.reader(file), [])
    if not (classes or targets) or not "".join(header[_BEFORE_THE_TRUTH:][:1]).startswith("true_"):
        return None
    # By place, since a target may have any name.
    words = _BEFORE_THE_TRUTH + 2 * bool(classes)
    types = {str(place): pa.string() if place < words else pa.float64() for place in range(len(header))}
    table = arrow_csv.read_csv(
        path,
        arrow_csv.ReadOptions(column_names=list(types), skip_rows_after_names=1, block_size=1 << 24),
        arrow_csv.ParseOptions(newlines_in_values=True),
        arrow_csv.ConvertOptions(column_types=types),
    )
    numbers = np.column_stack([column.to_numpy() for column in table.columns[words:]])
    if not np.isfinite(numbers).all():
        return None
    if not classes:
        return Answers(
            table[0],
            targets,
            numbers[:, : len(targets)],
            numbers[:, len(targets) :],
            are_labels=description.get("task") == "multilabel",
        )
    cells = pa.array([as_text_cell(name) for name in classes])
    truth, predicted = (compute.index_in(table[place], cells).to_numpy() for place in (words - 2, words - 1))
    return Answers(table[0], classes, truth, predicted, numbers if numbers.shape[1] == len(classes) else None)
