"""Raw values to model inputs, by the description that training left beside the model."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from macml.runner.data.arrays import check_numbers
from macml.runner.data.disk import image_files
from macml.runner.data.tabular import features
from macml.runner.data.tabular.cells import Cells, as_text
from macml.runner.data.tabular.labelled_table import read_times
from macml.runner.data.tabular.table_file import Dialect, find_column
from macml.runner.data.tabular.tokens import Tokenizer
from macml.runner.errors import BadInput

Description = dict[str, Any]
Block = tuple[list[str], Any]


def encode(raw: Any, description: Description) -> Any:
    """A batch of model inputs from an array, a DataFrame, a dict, records, strings, or images."""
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
        items = [raw] if isinstance(raw, str | Path | Image.Image) else raw
        if isinstance(items, list | tuple) and items and isinstance(items[0], str | Path | Image.Image):
            return decode_images(items, description)
    return conform(raw, description["inputs"], kind, "The input")


def is_single(spec: Any) -> bool:
    return isinstance(spec, dict) and isinstance(spec.get("dtype"), str)


def conform(raw: Any, spec: Any, kind: str, where: str, first: int = 0) -> Any:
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
    x, shape = np.asarray(raw), tuple(spec["shape"])
    if spec["dtype"] == "string":
        return x.astype(object)
    check_numbers(np.atleast_1d(x), where, first)

    def fits(own: tuple[int, ...]) -> bool:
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


def decode_images(images: Sequence[Any], description: Description) -> np.ndarray:
    shape = tuple(description["inputs"]["shape"])
    decoded = [
        image_files.pixels(image.copy(), shape)
        if isinstance(image, Image.Image)
        else image_files.decode(str(image), shape)
        for image in images
    ]
    return np.stack(decoded).astype(np.float32) / 255


_last_tokenizer: list[Any] = [None, None]


def tokenizer_of(description: Description) -> Tokenizer:
    """Kept between calls, since indexing a vocabulary costs far more than encoding a sentence."""
    encoding = description["encoding"]
    if _last_tokenizer[0] is not encoding:
        _last_tokenizer[:] = (
            encoding,
            Tokenizer(encoding["vocabulary"], encoding["length"], encoding["lowercase"]),
        )
    return _last_tokenizer[1]


def dialect_of(encoding: dict[str, Any]) -> Dialect:
    return Dialect(decimal=encoding.get("decimal"), date_format=encoding.get("date_format"))


class Windows:
    """The window that ends at each row, from the last rows seen of its group."""

    def __init__(self, encoding: dict[str, Any]) -> None:
        self._encoding = encoding
        self._recent: dict[str, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=encoding["window"]))
        self._latest: dict[str, float] = {}

    def ending_in(self, frame: pd.DataFrame, cells: Cells, ids: list[str]) -> Iterator[Block]:
        group, time = (self._encoding[role] for role in ("group", "time"))
        groups = [""] * len(frame)
        if group:
            groups = cells.labels(frame[find_column(group, frame.columns, "The group", cells.where)]).tolist()
        times = read_times(frame[time], cells) if time in frame.columns else None
        found: list[tuple[str, np.ndarray]] = []
        for row, values in enumerate(features.encode(frame, cells, self._encoding["features"])):
            name = groups[row]
            if times is not None:
                if times[row] <= self._latest.get(name, -np.inf):
                    raise BadInput(
                        f"{cells.where}, row {frame.index[row]}: {time} does not advance. Sort the rows by it."
                    )
                self._latest[name] = times[row]
            recent = self._recent[name]
            recent.append(values.copy())
            if len(recent) == recent.maxlen:
                found.append((ids[row], np.array(recent)))
            if found and (len(found) == 256 or row == len(frame) - 1):
                yield [own for own, _ in found], np.stack([window for _, window in found])
                found = []


def _encode_rows(raw: Any, description: Description) -> np.ndarray:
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
            x = features.encode(frame, Cells("the input", dialect_of(encoding), None), encoding["features"])
            return conform(x.reshape(*values.shape[:2], -1), description["inputs"], "series", "The input")
        encoding = {**encoding, "group": None, "time": None}
    frame = frame.rename(columns=str)
    cells = Cells.of(frame, "the input", dialect_of(encoding))
    if description["kind"] == "table":
        return features.encode(frame, cells, encoding["features"])
    blocks = [x for _, x in Windows(encoding).ending_in(frame, cells, [""] * len(frame))]
    if not blocks:
        raise BadInput(f"The input has no series with the {encoding['window']} rows that a window needs.")
    return np.concatenate(blocks)
