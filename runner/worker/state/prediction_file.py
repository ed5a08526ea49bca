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
from macml.runner.data.prediction_input import Input
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.spreadsheet import as_text_cell

_SCORED_CELLS = 100_000


class PredictionFile:
    def __init__(
        self,
        folder: Path,
        output: Path,
        description: dict[str, Any],
        state: dict[str, Any],
        source: Input | None = None,
    ) -> None:
        """`state` is what an earlier `sync` returned, or empty. Whatever was written after it is cut off."""
        self._partial, self._output, self._description = (
            folder / file_names.PARTIAL_OUTPUT,
            output,
            description,
        )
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
        partial = folder / file_names.PARTIAL_OUTPUT
        return partial.exists() and partial.stat().st_size >= state["bytes"]

    def add(self, ids: list[str], outputs: Any) -> None:
        first, self.rows = self.rows, self.rows + len(ids)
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
        self._file.flush()
        os.fsync(self._file.fileno())
        return {"rows": self.rows, "bytes": self._file.tell(), "row_shape": self._row_shape}

    def publish(self) -> None:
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
        """Against the input's own targets. From the published file, which has the rows of every attempt."""
        truth, classifies = self._truth, "classes" in self._description
        if truth is None or self._description.get("heads"):
            return {}
        are_labels = self._description.get("task") == "multilabel"
        first, count, sums = 0, 0, np.zeros(3)
        for values in self._published(skip=1 + classifies):
            right, first = truth[first : first + len(values)], first + len(values)
            if not (classifies or right.shape == values.shape):
                return {}
            known = ~np.isnan(np.column_stack([right, values])).any(axis=1)
            right, values, count = right[known], values[known], count + int(known.sum())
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
        """The numbers, some rows at a time. `skip` counts the columns of text in a table."""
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
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        self._file.write(text.getvalue().encode(errors="backslashreplace"))
