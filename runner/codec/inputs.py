"""Raw values to model inputs, by the description that training left beside the model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from . import features, new_rows, subheaders
from .description import Description, Encoding
from .messages import BadInput
from .new_rows import AnyCells, cells_of
from .pandas_losses import restore_labels
from .pictures import Picture, decode_batch
from .reading import Notes, Reading, find_column
from .text_cells import as_text
from .tokens import Tokenizer

_NOTES = Notes(keys=())
"""A `Predictor` takes no key about its input, and repeats no line."""


def encode(raw: Any, description: Description) -> Any:
    """Return a batch of model inputs from an array, a DataFrame, a dict, records, strings, or images."""
    kind = description["kind"]
    if kind == "text":
        name = description["encoding"].get("text")
        if isinstance(raw, pd.DataFrame | dict):
            raw = raw[find_column(name or "text", raw, "The text column", "the input")]
        texts = [raw] if isinstance(raw, str) else as_text(pd.Series(list(raw), dtype=object)).tolist()
        return tokenizer_of(description).encode(texts)
    if kind in ("table", "series"):
        return _encode_rows(raw, description)
    if kind == "images":
        items = [raw] if isinstance(raw, Picture) else raw
        if isinstance(items, list | tuple) and items and isinstance(items[0], Picture):
            return decode_batch(items, description["inputs"]["shape"])
    return conform(raw, description["inputs"], kind, "The input")


def is_single(spec: Any) -> bool:
    """Return whether an input spec describes one array, and not a list or dict of them."""
    return isinstance(spec, dict) and isinstance(spec.get("dtype"), str)


def conform(raw: Any, spec: Any, kind: str, where: str, first: int = 0) -> Any:
    """Reshape and cast arrays to fit the model's input `spec`, and scale byte images to 0 to 1.

    Raise BadInput if they cannot fit.
    """
    if isinstance(spec, list):
        if not isinstance(raw, list | tuple) or len(raw) != len(spec):
            raise BadInput(f"{where} must be a list of {len(spec)} arrays, one for each input of the model.")
        return tuple(conform(part, each, kind, where, first) for part, each in zip(raw, spec, strict=True))
    if not is_single(spec):
        if missing := [name for name in spec if not hasattr(raw, "keys") or name not in raw]:
            raise BadInput(
                f"{where} needs an array named {missing[0]}. The model's inputs are {', '.join(spec)}."
            )
        return {name: conform(raw[name], each, kind, where, first) for name, each in spec.items()}
    x = np.asarray(raw)
    shape = tuple(spec["shape"])
    if spec["dtype"] == "string":
        return x.astype(object)
    check_numbers(np.atleast_1d(x), where, first)

    def fits(own: tuple[int, ...]) -> bool:
        """Return whether a shape matches that of one example, where None matches any size."""
        return len(own) == len(shape) and all(
            size in (None, found) for size, found in zip(shape, own, strict=True)
        )

    if not (x.ndim and fits(x.shape[1:])):
        if x.ndim and fits((*x.shape[1:], 1)):
            x = x[..., None]
        elif fits(x.shape) or fits((*x.shape, 1)):
            x = x.reshape(1, *x.shape, *[1] * (len(shape) - x.ndim))
        elif x.ndim == 2 and None not in shape and x.shape[1] == np.prod(shape):
            x = x.reshape(-1, *shape)
        else:
            raise BadInput(f"{where} has the shape {x.shape}, but the model takes examples of shape {shape}.")
    if kind == "images" and x.dtype == np.uint8:
        return x.astype(np.float32) / 255
    if kind == "images" and x.size and (x.min() < -0.01 or x.max() > 1.01):
        raise BadInput(
            f"{where} runs from {x.min():g} to {x.max():g}. Images must be uint8, or floats from 0 to 1."
        )
    return x.astype(spec["dtype"], copy=False)


_last_tokenizer: list[Any] = [None, None]


def tokenizer_of(description: Description) -> Tokenizer:
    """Return the tokenizer of a text model.

    It is kept between calls, since indexing a vocabulary costs far more than encoding a sentence.
    """
    encoding = description["encoding"]
    if _last_tokenizer[0] is not encoding:
        _last_tokenizer[:] = (
            encoding,
            Tokenizer(
                encoding["vocabulary"],
                encoding["length"],
                encoding["lowercase"],
                encoding.get("rules", "format_1"),
            ),
        )
    return _last_tokenizer[1]


def _encode_rows(raw: Any, description: Description) -> np.ndarray:
    """Return the model inputs for rows of a table or a series that come as a DataFrame, a dict, records or an array."""
    encoding = description["encoding"]
    names = [step["name"] for step in encoding["features"]]
    records = isinstance(raw, list) and raw and isinstance(raw[0], dict)
    if isinstance(raw, dict):
        frame = pd.DataFrame(raw if any(np.ndim(value) for value in raw.values()) else [raw])
    elif records or isinstance(raw, pd.DataFrame):
        frame = pd.DataFrame(raw)
    elif isinstance(raw, pd.Series) and set(names) <= set(raw.index):
        frame = pd.DataFrame([raw.to_dict()])
    else:
        values = np.asarray(raw)
        one_column = values.ndim == 1 and len(names) == 1
        values = values[:, None] if one_column else np.atleast_2d(values)
        if values.shape[-1] != len(names) or values.ndim > (3 if description["kind"] == "series" else 2):
            raise BadInput(
                f"The input has the shape {values.shape}, but its columns must be {', '.join(names)}."
            )
        frame = pd.DataFrame(values.reshape(-1, len(names)), columns=names)
        if values.ndim == 3:
            columns = new_rows.read_inputs(frame, _cells(frame, encoding), encoding)
            windows = np.arange(len(frame)) // values.shape[1] if "reading" in encoding else None
            x = features.encode(columns, encoding["features"], windows)[:]
            return conform(x.reshape(*values.shape[:2], -1), description["inputs"], "series", "The input")
        encoding = {**encoding, "group": None, "time": None}
    rows = encode_frame(frame, description["kind"], encoding)
    return rows.x[rows.places[rows.places >= 0]]


def encode_frame(frame: pd.DataFrame, kind: str, encoding: Encoding) -> new_rows.NewRows:
    """Read and encode a DataFrame's rows as training did: each alone for a table, or as windows for a series."""
    frame = frame.rename(columns=str)
    skipped = subheaders.count_known(frame, Reading.of_run(encoding).subheaders)
    frame = frame.iloc[skipped:]
    if frame.empty:
        raise BadInput("The input has no rows.")
    frame = restore_labels(frame, encoding["features"])
    read = new_rows.of_table if kind == "table" else new_rows.of_series
    unseen = new_rows.Unseen()
    rows = read(frame, _cells(frame, encoding), encoding, unseen)
    unseen.warn(_NOTES)
    unanswered = np.full(skipped, -1)
    answer_rows = np.where(rows.answer_rows < 0, -1, rows.answer_rows + skipped)
    return new_rows.NewRows(rows.x, np.append(unanswered, rows.places), np.append(unanswered, answer_rows))


def _cells(frame: pd.DataFrame, encoding: Encoding) -> AnyCells:
    """Return a reader for the frame's cells that keeps to the training file's conventions."""
    reading = Reading.of_run(encoding)
    return cells_of(
        frame, "the input", reading.said, "", _NOTES, reading.format, decimal=reading.decimal, strict=True
    )


def check_numbers(x: Any, where: str, first: int = 0) -> None:
    """Raise BadInput unless `x` holds finite numbers. `first` is the index of its first example, for the message."""
    if x.dtype.kind not in "biuf":
        raise BadInput(
            f"{where} holds {x.dtype} values, and a model needs numbers. Try data=text or data=table."
        )
    if x.dtype.kind != "f":
        return
    step = max(1, (1 << 20) // max(1, int(np.prod(x.shape[1:]))))
    for start in range(0, len(x), step):
        block = x[start : start + step]
        if not (finite := np.isfinite(block).reshape(len(block), -1).all(axis=1)).all():
            index = first + start + finite.argmin()
            raise BadInput(
                f"{where} has NaN or infinity in the example at index {index}. Fill it in or remove it."
            )
