"""New rows of a table or a series, read and encoded as training read its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from . import features, format_1, sequence
from .cells import Cells
from .description import Description, Encoding
from .messages import BadInput
from .reading import Column, Dialect, Notes, Reading, column_named, find_column
from .text_cells import folded, labels

AnyCells = Cells | format_1.Format1Cells


@dataclass(frozen=True)
class NewRows:
    """The encoded rows of a prediction's input."""

    x: Any
    """The model's inputs, indexed by an array of places."""
    places: np.ndarray
    """For each row, its place in `x`, or -1 if it can have no answer."""
    answer_rows: np.ndarray
    """For each row, the row that holds its true answer, or -1."""


def cells_of(
    frame: pd.DataFrame,
    where: str,
    dialect: Dialect,
    delimiter: str,
    notes: Notes,
    format: int,
    **changes: Any,
) -> AnyCells:
    """Return the reader of a table's cells for this format.

    `changes` are fields of `Format1Cells`, which format 1 does without.
    """
    if format == 1:
        return format_1.Format1Cells.of(frame, where, dialect, delimiter)
    return dataclasses.replace(Cells.of(frame, where, dialect, delimiter, notes), format=format, **changes)


def read_times(column: pd.Series, cells: AnyCells, known: Column | None = None) -> tuple[Column, np.ndarray]:
    """Read the column of times as numbers, times of day or dates, and raise BadInput if a row has none."""
    kind = cells.kind(column)
    known = None if known and known.kind == "label" else known
    how, times = cells.read(column, known or Column(kind if kind in ("number", "clock") else "date"))
    require_present(column, np.isnan(times), cells.where, "Every row needs its time.")
    return how, times


def require_present(column: pd.Series, missing: np.ndarray, where: str, fix: str) -> None:
    """Raise a BadInput that names the first row in which the column is `missing`, if there is one."""
    if missing.any():
        more = f", and in {missing.sum() - 1:,} more rows" if missing.sum() > 1 else ""
        raise BadInput(
            f"{where}, row {column.index[missing.argmax()]}: {column.name} is missing{more}. {fix}"
        )


def read_inputs(frame: pd.DataFrame, cells: AnyCells, encoding: Encoding) -> dict[str, pd.Series]:
    """Find each of the model's input columns in a frame, and read it as training did."""
    known = Reading.of_run(encoding).columns
    columns = {}
    for step in encoding["features"]:
        found = find_column(step["name"], frame.columns, "One of the model's inputs", cells.where)
        columns[step["name"]] = pd.Series(cells.read(frame[found], known[step["name"]])[1], frame.index)
    return columns


def of_table(frame: pd.DataFrame, cells: AnyCells, encoding: Encoding, unseen: Unseen) -> NewRows:
    """Encode each row of a table as one example, and count what training never met."""
    columns = read_inputs(frame, cells, encoding)
    x = features.encode(columns, encoding["features"])
    rows = np.arange(len(frame))
    unseen.count(columns, x, encoding["features"])
    return NewRows(x, rows, rows)


def of_series(frame: pd.DataFrame, cells: AnyCells, encoding: Encoding, unseen: Unseen) -> NewRows:
    """Sort and encode the rows of a series, so that each row with enough history gets the window that ends at it."""
    reading = Reading.of_run(encoding)
    group = encoding["group"]
    time = encoding["time"]
    groups = np.zeros(len(frame), np.int64)
    if group:
        groups = labels(frame[find_column(group, frame.columns, "The group", cells.where)])[0]
    times: Any = None
    if found := time and column_named(time, frame.columns):
        times = read_times(frame[found], cells, reading.columns.get(time))[1]
    elif (names := encoding.get("order_by")) and all(column_named(name, frame.columns) for name in names):
        times = sum(
            cells.read(frame[column_named(name, frame.columns)], reading.columns[name])[1] for name in names
        )
    order = sequence.in_order(groups, times)
    groups = groups[order]
    if time and times is not None:
        sequence.refuse_repeats(groups, times[order], frame.index[order], cells.where, time, "Remove one.")

    columns = {name: column.iloc[order] for name, column in read_inputs(frame, cells, encoding).items()}
    values = features.encode(columns, encoding["features"], groups if reading.format > 1 else None)
    unseen.count(columns, values, encoding["features"])
    (position, sizes) = sequence.positions(groups)
    window = encoding["window"]
    horizon = encoding["horizon"]
    ends = np.flatnonzero(position >= window - 1)
    if not len(ends):
        raise BadInput(f"{cells.where} has no series with the {window} rows that a window needs.")
    places, answer_rows = np.full((2, len(frame)), -1)
    places[order[ends]] = np.arange(len(ends))
    judged = ends[position[ends] + horizon < sizes[ends]]
    answer_rows[order[judged]] = order[judged + horizon]
    return NewRows(sequence.Windows(values, ends - window + 1, window), places, answer_rows)


class Unseen:
    """Counts what training never met, over all the pieces of an input."""

    def __init__(self) -> None:
        """Start with no rows counted."""
        self._rows = 0
        self._counts: Counter[str] = Counter()
        self._labels: dict[str, str] = {}

    def count(self, columns: dict[str, pd.Series], x: features.Encoded, recipe: features.Recipe) -> None:
        """Add to the counts the labels that training never saw, and the gaps in columns that had none."""
        self._rows += len(x)
        for step, part in zip(recipe, x.parts, strict=True):
            name = step["name"]
            if step["kind"] == "label" and (unseen := part < 0).any():
                self._counts[name] += int(unseen.sum())
                self._labels.setdefault(name, columns[name].iloc[unseen.argmax()][:40])
            elif (
                step["kind"] != "label" and not step["flag_missing"] and (gaps := columns[name].isna().sum())
            ):
                self._counts[name] += int(gaps)

    def warn(self, notes: Notes) -> None:
        """Give a warning for each column that had unknown labels or unexpected gaps."""
        for name, count in self._counts.items():
            share = f"{count:,} of {self._rows:,} rows"
            notes.warn(
                f"In {name}, {share} have a label that the model did not learn, such as {self._labels[name]!r}. "
                "They count as none of its labels."
                if name in self._labels
                else f"{name} is missing in {share}, which it never was in training."
            )


def truth(frame: pd.DataFrame, cells: AnyCells, description: Description, notes: Notes) -> np.ndarray | None:
    """Return the true targets if the rows hold them, or else None: values, or class numbers with -1 for a new class.

    NaN is a gap.
    """
    known = Reading.of_run(description["encoding"]).targets
    known = known or dict.fromkeys(description.get("targets") or (), Column("number"))
    found = [column_named(name, frame.columns) for name in known]
    if not known or None in found:
        return None
    try:
        columns = [cells.read(frame[name], how)[1] for name, how in zip(found, known.values(), strict=True)]
    except BadInput as error:  # The predictions do not need the target.
        notes.warn(f"The predictions are not scored. {error}")
        return None
    if "classes" not in description:
        return np.stack(columns, axis=1)
    classes = description["classes"]
    if isinstance(columns[0], np.ndarray):
        with contextlib.suppress(ValueError):
            return np.where(
                np.isnan(columns[0]), np.nan, pd.Index(map(float, classes)).get_indexer(columns[0])
            )
    numbers = {folded(name): number for number, name in enumerate(classes)} | {"": np.nan}
    places, names = labels(pd.Series(columns[0]), fold=True)
    return np.array([numbers.get(name, -1) for name in names], np.float64)[places]
