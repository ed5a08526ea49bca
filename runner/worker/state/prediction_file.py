"""The output of a predict job. It grows in the job's folder, and takes its real name only when whole."""

from __future__ import annotations

import csv
import io
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from macml.runner.data.predicting import prediction_output
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import replacing


class PredictionFile:
    def __init__(
        self, folder: Path, output: Path, description: dict[str, Any], state: dict[str, Any]
    ) -> None:
        """`state` is what an earlier `sync` returned, or empty. Whatever was written after it is cut off."""
        self._partial, self._output, self._description = (
            folder / file_names.PARTIAL_OUTPUT,
            output,
            description,
        )
        self._is_table = output.suffix.lower() == ".csv"
        self.rows: int = state.get("rows", 0)
        self._row_shape: list[int] | None = state.get("row_shape")
        self._file = self._partial.open("a+b")
        self._file.truncate(state.get("bytes", 0))
        self._file.seek(0, os.SEEK_END)
        if self._is_table and not state:
            self._write_rows([prediction_output.columns(description)])

    @staticmethod
    def holds(folder: Path, state: dict[str, Any]) -> bool:
        partial = folder / file_names.PARTIAL_OUTPUT
        return partial.exists() and partial.stat().st_size >= state["bytes"]

    def add(self, ids: list[str], outputs: Any) -> None:
        self.rows += len(ids)
        if self._is_table:
            self._write_rows(prediction_output.rows(ids, outputs, self._description))
            return
        values = prediction_output.as_array(outputs, self._description).astype("<f4")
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

    def _write_rows(self, rows: list[list[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        self._file.write(text.getvalue().encode(errors="backslashreplace"))
