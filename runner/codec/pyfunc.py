"""What `mlflow.pyfunc.load_model` runs: raw input in, and the columns of `macml-predict` out.

Its folder holds `model.keras`, `code.json` and, unless a script trained the model, `inputs.json`.
"""

from __future__ import annotations

import base64
import binascii
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from . import inputs, keras_file, outputs
from .description import Description
from .messages import BadInput
from .pictures import Picture
from .reading import column_named, id_column
from .text_cells import text_of

_BATCH_SIZE = 128
_UPGRADE = "For encoded numbers in and logits out, use get_raw_model() of the loaded model."


def _load_pyfunc(path: str) -> ArrayModel:
    """Load the model in a logged model's data folder. MLflow calls this function by its name."""
    folder = Path(path)
    try:
        model = keras_file.load_logged(folder, json.loads((folder / "code.json").read_text(encoding="utf-8")))
    except ModuleNotFoundError as error:
        raise MlflowException(
            f"This model needs the module {error.name}. Install its requirements.txt."
        ) from None
    except BadInput as error:
        raise MlflowException(str(error)) from None
    if not (folder / "inputs.json").exists():
        return ArrayModel(model)
    return RawModel(model, json.loads((folder / "inputs.json").read_text(encoding="utf-8")))


class ArrayModel:
    """Arrays in and arrays out, as `model.predict` does."""

    def __init__(self, model: Any) -> None:
        """Keep the Keras model that answers."""
        self._model = model

    def get_raw_model(self) -> Any:
        """Return the Keras model itself. MLflow calls this method by its name."""
        return self._model

    def predict(self, data: Any, params: Any = None) -> Any:
        """Return the model's outputs for arrays, a dict of arrays or a DataFrame of numbers, computed in batches."""
        if isinstance(data, pd.DataFrame):
            return pd.DataFrame(self.predict(data.to_numpy()), index=data.index)
        if isinstance(data, dict):
            data = {name: np.asarray(array) for name, array in data.items()}
        elif not (isinstance(data, list | tuple) and all(isinstance(each, np.ndarray) for each in data)):
            data = np.asarray(data)
        return self._outputs(
            keras_file.map_arrays(lambda array, rows=rows: array[rows], data)
            for rows in _batch_slices(len(keras_file.list_arrays(data)[0]))
        )

    def _outputs(self, batches: Iterable[Any]) -> Any:
        """Return the model's outputs for all the batches, joined."""
        parts = keras_file.answer_on_the_cpu(self._model, batches)
        return keras_file.map_arrays(lambda *arrays: np.concatenate(arrays), *parts)


class RawModel(ArrayModel):
    """Takes raw rows, text or images, encodes them as training did, and answers with a table."""

    def __init__(self, model: Any, description: Description) -> None:
        """Keep the Keras model, and the description of its raw input and its answers."""
        super().__init__(model)
        self._description = description

    def predict(self, data: Any, params: Any = None) -> Any:
        """Encode raw input and return the table of predictions. Bad input raises an MlflowException that says why."""
        try:
            if self._description["kind"] in ("table", "series"):
                return self._predict_rows(data)
            return self._predict_examples(data)
        except BadInput as error:  # A server hides the message of any other exception.
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _predict_rows(self, frame: pd.DataFrame) -> Any:
        """Return the predictions for a table or a series, row for row. A row with no full window gets empty cells."""
        kind = self._description["kind"]
        encoding = self._description["encoding"]
        if frame.columns.empty:  # MLflow has dropped those that the signature does not name.
            names = ", ".join(step["name"] for step in encoding["features"])
            raise BadInput(f"This model takes raw rows, with the columns {names}. {_UPGRADE}")
        if len(frame) == 1 and all(isinstance(cell, list) for cell in frame.iloc[0]):
            frame = pd.DataFrame(frame.iloc[0].to_dict())  # MLflow takes a dict of lists of text for one row.
        if frame.empty:
            raise BadInput("The input has no rows.")
        rows = inputs.encode_frame(frame, kind, encoding)
        answered = np.flatnonzero(rows.places >= 0)
        values = self._outputs(rows.x[rows.places[answered[part]]] for part in _batch_slices(len(answered)))
        ids = self._row_ids(frame, len(frame))
        table = self._tabulate([ids[row] for row in answered], values)
        if not isinstance(table, pd.DataFrame):
            return table
        table = table.set_axis(answered).reindex(range(len(frame)))
        return table.assign(id=ids).set_axis(frame.index)

    def _predict_examples(self, data: Any) -> Any:
        """Return the table of predictions for a batch of texts, images or arrays."""
        kind = self._description["kind"]
        if isinstance(data, list) and data and isinstance(data[0], dict):
            data = pd.DataFrame(data)
        raw = data
        if kind == "text":
            raw = self._extract_texts(data)
        elif kind == "images":
            raw = _extract_pictures(data)
        if kind != "text" and isinstance(raw, np.ndarray) and raw.dtype.kind == "f":
            warnings.warn(f"This model returns a table of classes or values. {_UPGRADE}", stacklevel=1)
        try:
            x = inputs.encode(raw, self._description)
        except BadInput:
            raise
        except (TypeError, ValueError) as error:
            raise BadInput(f"The input cannot be read as a batch of examples: {error}") from None
        count = len(keras_file.list_arrays(x)[0])
        table = self._tabulate(self._row_ids(data, count), super().predict(x))
        is_by_row = isinstance(data, pd.DataFrame | pd.Series) and isinstance(table, pd.DataFrame)
        return table.set_axis(data.index) if is_by_row and len(data) == count else table

    def _extract_texts(self, data: Any) -> Any:
        """Return the input as text to encode, unwrapping a frame of one column. Anything else raises BadInput."""
        if isinstance(data, pd.DataFrame) and len(data.columns) == 1:
            data = data.iloc[:, 0]
        if isinstance(data, pd.DataFrame | dict | str):
            return data
        if not isinstance(data, Iterable) or not all(
            isinstance(each, str) or _is_missing(each) for each in data
        ):
            raise BadInput(f"This model takes text: a string, or a list of them. {_UPGRADE}")
        return data

    def _row_ids(self, data: Any, count: int) -> list[Any]:
        """Return an id for each example: the cells of the frame's id column if it has one, or else the row numbers."""
        if isinstance(data, pd.DataFrame):
            named = self._description.get("encoding", {}).get("id")
            if own := id_column(named, data.columns):
                return text_of(data[own]).to_pylist()
        return [str(row) for row in range(count)]

    def _tabulate(self, ids: list[str], values: Any) -> Any:
        """Turn the model's outputs into the table that `macml-predict` writes, or into an array if they fit no table."""
        try:
            names = outputs.columns(self._description)
        except BadInput:  # They fit no table, as with a class for each pixel.
            return outputs.as_array(values, self._description)
        return pd.DataFrame(outputs.rows(ids, values, self._description), columns=names)


def _batch_slices(count: int) -> list[slice]:
    """Return the slices that cut `count` examples into batches. No examples at all raises BadInput."""
    if not count:
        raise BadInput("The input has no examples.")
    return [slice(first, first + _BATCH_SIZE) for first in range(0, count, _BATCH_SIZE)]


def _is_missing(cell: Any) -> bool:
    """Return whether a cell is a single missing value, such as None or NaN."""
    return np.ndim(cell) == 0 and pd.isna(cell)


def _extract_pictures(data: Any) -> Any:
    """Return a request's images as a list of files or pictures, with base64 decoded, or else as one array."""
    if isinstance(data, pd.DataFrame):
        data = data[column_named("image", map(str, data.columns)) or data.columns[0]]
    items = data
    if isinstance(data, Picture):
        items = [data]
    elif isinstance(data, pd.Series):
        items = list(data)
    if not isinstance(items, list | tuple):
        return items
    if all(isinstance(each, Picture) for each in items):
        return [_from_base64(each) if isinstance(each, str) else each for each in items]
    try:
        array = np.asarray(items)
    except ValueError:
        raise BadInput("Images that come as arrays must all have one shape.") from None
    is_bytes = array.dtype.kind == "i" and array.min() >= 0 and array.max() <= 255  # JSON has no uint8.
    return array.astype(np.uint8) if is_bytes else array


def _from_base64(text: str) -> bytes:
    """Decode an image file that was sent as base64.

    Text is never taken as a path, by which a request could read the server's files.
    """
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadInput(
            f"{text[:40]!r} is not an image file in base64. Pass the file's bytes, or a pathlib.Path."
        ) from None
