"""The output of a predict job. It grows in the job's folder, and takes its real name only when whole."""

from __future__ import annotations

import csv
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from macml.runner.codec import outputs as prediction_output
from macml.runner.codec.description import Description
from macml.runner.data.prediction_input import Input
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.spreadsheet import as_text_cell

_SCORED_CELLS = 100_000


class PredictionFile:
    """Writes predictions to a .csv or .npy file, in a way that survives a restart."""

    def __init__(
        self,
        folder: Path,
        output: Path,
        description: Description,
        state: dict[str, Any],
        source: Input | None = None,
    ) -> None:
        """Open the partial output.

        `state` is what an earlier `sync` returned, or empty. Whatever was written after it is cut off.
        """
        self._partial = folder / file_names.PARTIAL_OUTPUT
        self._output = output
        self._description = description
        self._unanswered, self._truth = (source.unanswered, source.truth) if source else (None, None)
        self._is_table = output.suffix.lower() == ".csv"
        self.rows: int = state.get("rows", 0)
        self._row_shape: list[int] | None = state.get("row_shape")
        self._file = self._partial.open("a+b")
        self._file.truncate(state.get("bytes", 0))
        self._file.seek(0, os.SEEK_END)
        if self._is_table and not state:
            self._write_rows([prediction_output.columns(description, as_text_cell)])

    @staticmethod
    def holds(folder: Path, state: dict[str, Any]) -> bool:
        """Return whether the partial output in `folder` still has all the bytes that `state` counts."""
        partial = folder / file_names.PARTIAL_OUTPUT
        return partial.exists() and partial.stat().st_size >= state["bytes"]

    def add(self, ids: list[str], outputs: Any) -> None:
        """Append a batch's answers to the partial output, with blanks for the rows that can have none."""
        first = self.rows
        self.rows = self.rows + len(ids)
        blank = np.zeros(len(ids), bool) if self._unanswered is None else self._unanswered[first : self.rows]
        if self._is_table:
            rows = zip(
                prediction_output.rows(ids, outputs, self._description, as_text_cell), blank, strict=True
            )
            self._write_rows([[row[0], *[""] * (len(row) - 1)] if empty else row for row, empty in rows])
            return
        values = prediction_output.as_array(outputs, self._description).astype("<f4")
        values[blank] = np.nan
        self._row_shape = self._row_shape or list(values.shape[1:])
        if list(values.shape[1:]) != self._row_shape:
            raise BadInput("The outputs differ in shape from row to row, so they fit no single array.")
        self._file.write(values.tobytes())

    def sync(self) -> dict[str, Any]:
        """Flush the partial output to disk, and return the state from which writing can go on."""
        self._file.flush()
        os.fsync(self._file.fileno())
        return {"rows": self.rows, "bytes": self._file.tell(), "row_shape": self._row_shape}

    def publish(self) -> None:
        """Copy the partial output to the real output file atomically, with an .npy header if it needs one,
        and close it.
        """
        self._file.seek(0)
        with self._file, replacing(self._output) as scratch, scratch.open("wb") as whole:
            if not self._is_table:
                header = {
                    "descr": "<f4",
                    "fortran_order": False,
                    "shape": (self.rows, *(self._row_shape or ())),
                }
                np.lib.format.write_array_header_1_0(whole, header)
            shutil.copyfileobj(self._file, whole)

    def scores(self) -> dict[str, float]:
        """Score the predictions against the input's own targets, or return {} if it has none.

        They are read from the published file, which has the rows of every attempt.
        """
        truth = self._truth
        classifies = "classes" in self._description
        if truth is None or self._description.get("heads"):
            return {}
        are_labels = self._description.get("task") == "multilabel"
        first = 0
        count = 0
        sums = np.zeros(3)
        for values in self._published(skip=2 if classifies else 1):
            right = truth[first : first + len(values)]
            first = first + len(values)
            if not (classifies or right.shape == values.shape):
                return {}
            known = ~np.isnan(np.column_stack([right, values])).any(axis=1)
            right = right[known]
            values = values[known]
            count = count + int(known.sum())
            if classifies:
                sums[0] += (right == values.argmax(axis=1)).sum()
            else:
                cells = (right == (values > 0.5), np.abs(right - values), np.square(right - values))
                sums += [each.mean(axis=1).sum() for each in cells]
        if not count:
            return {}
        accuracy, mae, mse = (sums / count).tolist()
        scores = {"accuracy": accuracy} if classifies or are_labels else {"mae": mae, "rmse": mse**0.5}
        return {"scored_rows": count, **scores}

    def _published(self, skip: int) -> Iterator[np.ndarray]:
        """Yield the numbers of the published file, some rows at a time. `skip` counts the columns of text in a table."""
        if self._is_table:
            places = range(skip, len(prediction_output.columns(self._description)))
            size = 1 + _SCORED_CELLS // len(places)
            with pd.read_csv(self._output, usecols=places, skip_blank_lines=False, chunksize=size) as frames:
                yield from (frame.to_numpy(np.float64) for frame in frames)
            return
        with self._output.open("rb") as file:
            np.lib.format.read_magic(file)
            width = int(np.prod(np.lib.format.read_array_header_1_0(file)[0][1:]))
            while block := file.read(4 * width * (1 + _SCORED_CELLS // width)):
                yield np.frombuffer(block, "<f4").reshape(-1, width)

    def _write_rows(self, rows: list[list[Any]]) -> None:
        """Append rows to the partial output as CSV."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        self._file.write(text.getvalue().encode(errors="backslashreplace"))
