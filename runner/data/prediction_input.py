"""Raw files and values to model inputs, by the description that training left beside the model."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from macml.runner.data import features, image_files
from macml.runner.data.archives import is_archive, unpack
from macml.runner.data.array_files import read_arrays
from macml.runner.data.arrays import check_numbers, pick
from macml.runner.data.cells import Cells, as_text
from macml.runner.data.labelled_table import read_times
from macml.runner.data.table_file import Dialect, TableFile, find_column
from macml.runner.data.text import read_text
from macml.runner.data.tokens import Tokenizer
from macml.runner.errors import BadInput

Description = dict[str, Any]
Block = tuple[list[str], Any]
ARRAY_SUFFIXES = (".npy", ".npz", "-ubyte", "-ubyte.gz", ".idx")


@dataclass(frozen=True)
class Input:
    rows: int | None
    fingerprint: str
    batches: Callable[[int], Iterator[Block]]
    """Ids and model inputs, in input order, from the given row on."""


def open_input(path: Path, description: Description, batch_size: int) -> Input:
    if not path.exists():
        raise BadInput(f"The input {path} does not exist.")
    kind, key = description["kind"], image_files.listing_key([str(path)])
    if kind in ("images", "arrays") and path.name.lower().endswith(ARRAY_SUFFIXES):
        return _open_arrays(path, description, batch_size, key)
    if kind == "images" or (kind == "text" and (path.is_dir() or is_archive(path))):
        return _open_files(path, description, batch_size)
    if kind == "arrays":
        raise BadInput(
            f"This model was trained on arrays, so its input must be an .npy or .npz file, not {path}."
        )
    blocks = _line_blocks if kind == "text" and path.suffix.lower() == ".txt" else _table_blocks
    # One pass ahead names a broken cell before anything is written, and counts the rows.
    rows = sum(len(ids) for ids, _ in blocks(path, description))
    if not rows:
        window = description["encoding"].get("window")
        raise BadInput(
            f"{path} has {f'no series with the {window} rows that a window needs' if window else 'no rows'}."
        )
    return Input(rows, key, lambda start: _rebatched(blocks(path, description), start, batch_size))


def encode(raw: Any, description: Description) -> Any:
    """A batch of model inputs from an array, a DataFrame, a dict, records, strings, or images."""
    kind = description["kind"]
    if kind == "text":
        name = description["encoding"].get("text")
        if isinstance(raw, pd.DataFrame | dict):
            raw = raw[find_column(name or "text", raw, "The text column", "the input")]
        texts = [raw] if isinstance(raw, str) else as_text(pd.Series(list(raw), dtype=object)).tolist()
        return _tokenizer(description).encode(texts)
    if kind in ("table", "series"):
        return _encode_rows(raw, description)
    if kind == "images":
        items = [raw] if isinstance(raw, str | Path | Image.Image) else raw
        if isinstance(items, list | tuple) and items and isinstance(items[0], str | Path | Image.Image):
            return _decode(items, description)
    return _conform(raw, description["inputs"], kind, "The input")


def _is_single(spec: Any) -> bool:
    return isinstance(spec, dict) and isinstance(spec.get("dtype"), str)


def _conform(raw: Any, spec: Any, kind: str, where: str, first: int = 0) -> Any:
    if isinstance(spec, list):
        if not isinstance(raw, list | tuple) or len(raw) != len(spec):
            raise BadInput(f"{where} must be a list of {len(spec)} arrays, one for each input of the model.")
        return tuple(_conform(part, each, kind, where, first) for part, each in zip(raw, spec, strict=True))
    if not _is_single(spec):
        if missing := [name for name in spec if not hasattr(raw, "keys") or name not in raw]:
            raise BadInput(
                f"{where} needs an array named {missing[0]}. The model's inputs are {', '.join(spec)}."
            )
        return {name: _conform(raw[name], each, kind, where, first) for name, each in spec.items()}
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


def _open_arrays(path: Path, description: Description, batch_size: int, key: str) -> Input:
    arrays, spec = read_arrays(path), description["inputs"]
    if _is_single(spec):
        x = next(iter(arrays.values())) if len(arrays) == 1 else pick(arrays, "x", "train")
        if x is None or any("train" in name for name in arrays):
            raise BadInput(f"{path} holds {', '.join(arrays)}. Save the inputs alone, or under the name x.")
        arrays = {"x": x[:][None] if list(x.shape) == spec["shape"] else x}
    elif isinstance(spec, dict):
        arrays = {name: array for name, array in arrays.items() if name in spec} or arrays
    lengths = {array.shape[0] if array.shape else 0 for array in arrays.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise BadInput(f"The arrays of {path} must hold the same number of examples, and at least one.")
    rows = lengths.pop()

    def batches(start: int) -> Iterator[Block]:
        for first in range(start, rows, batch_size):
            last = min(rows, first + batch_size)
            part = {name: array[first:last] for name, array in arrays.items()}
            raw = part["x"] if _is_single(spec) else list(part.values()) if isinstance(spec, list) else part
            x = _conform(raw, spec, description["kind"], str(path), first)
            if _is_single(spec) and len(x) != last - first:
                raise BadInput(f"{path} does not hold examples of shape {tuple(spec['shape'])}.")
            yield [str(index) for index in range(first, last)], x

    return Input(rows, key, batches)


def _decode(images: Sequence[Any], description: Description) -> np.ndarray:
    shape = tuple(description["inputs"]["shape"])
    decoded = [
        image_files.pixels(image.copy(), shape)
        if isinstance(image, Image.Image)
        else image_files.decode(str(image), shape)
        for image in images
    ]
    return np.stack(decoded).astype(np.float32) / 255


def _open_files(path: Path, description: Description, batch_size: int) -> Input:
    is_text = description["kind"] == "text"
    folder = unpack(path) if is_archive(path) else path
    if folder.is_dir():
        paths = list(image_files.find_files(str(folder), (".txt",) if is_text else image_files.SUFFIXES))
    else:
        folder, paths = path.parent, [str(path)]
    if not paths:
        raise BadInput(f"{path} holds no {'.txt files' if is_text else 'images'}.")

    def batches(start: int) -> Iterator[Block]:
        tokenizer = _tokenizer(description) if is_text else None
        for first in range(start, len(paths), batch_size):
            chosen = [Path(file) for file in paths[first : first + batch_size]]
            x = tokenizer.encode(list(map(read_text, chosen))) if tokenizer else _decode(chosen, description)
            yield [str(file.relative_to(folder)) for file in chosen], x

    return Input(len(paths), image_files.listing_key(paths), batches)


_last_tokenizer: list[Any] = [None, None]


def _tokenizer(description: Description) -> Tokenizer:
    """Kept between calls, since indexing a vocabulary costs far more than encoding a sentence."""
    encoding = description["encoding"]
    if _last_tokenizer[0] is not encoding:
        _last_tokenizer[:] = (
            encoding,
            Tokenizer(encoding["vocabulary"], encoding["length"], encoding["lowercase"]),
        )
    return _last_tokenizer[1]


def _line_blocks(path: Path, description: Description) -> Iterator[Block]:
    """One text a line, with the line's number as its id."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (b"\xff\xfe", b"\xfe\xff")
    with path.open(encoding="utf-16" if wide else "utf-8-sig") as file:
        lines = ((str(number), line) for number, line in enumerate(file, 1) if line.strip())
        try:
            while block := list(itertools.islice(lines, 1024)):
                yield (
                    [number for number, _ in block],
                    _tokenizer(description).encode([line for _, line in block]),
                )
        except UnicodeError:
            raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _dialect(encoding: dict[str, Any]) -> Dialect:
    return Dialect(decimal=encoding.get("decimal"), date_format=encoding.get("date_format"))


def _table_blocks(path: Path, description: Description) -> Iterator[Block]:
    encoding, kind = description["encoding"], description["kind"]
    names = (
        [encoding.get("text") or "text"]
        if kind == "text"
        else [step["name"] for step in encoding["features"]]
    )
    file = TableFile(path, _dialect(encoding), names)
    windows = _Windows(encoding) if kind == "series" else None
    cells, done = None, 0
    for frame in file.chunks():
        cells = cells or Cells.of(frame, str(path), _dialect(encoding), file.delimiter)
        own = next((name for name in (encoding.get("id"), "id", "ID", "Id") if name in frame.columns), None)
        ids = as_text(frame[own]).tolist() if own else [str(row) for row in range(done, done + len(frame))]
        done += len(frame)
        if kind == "text":
            name = find_column(names[0], frame.columns, "The text column", str(path))
            yield ids, _tokenizer(description).encode(as_text(frame[name]).tolist())
        elif windows is not None:
            yield from windows.ending_in(frame, cells, ids)
        else:
            yield ids, features.encode(frame, cells, encoding["features"])


class _Windows:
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
            x = features.encode(frame, Cells("the input", _dialect(encoding), None), encoding["features"])
            return _conform(x.reshape(*values.shape[:2], -1), description["inputs"], "series", "The input")
        encoding = {**encoding, "group": None, "time": None}
    frame = frame.rename(columns=str)
    cells = Cells.of(frame, "the input", _dialect(encoding))
    if description["kind"] == "table":
        return features.encode(frame, cells, encoding["features"])
    blocks = [x for _, x in _Windows(encoding).ending_in(frame, cells, [""] * len(frame))]
    if not blocks:
        raise BadInput(f"The input has no series with the {encoding['window']} rows that a window needs.")
    return np.concatenate(blocks)


def _rebatched(blocks: Iterator[Block], skip: int, size: int) -> Iterator[Block]:
    ids: list[str] = []
    x: Any = None
    for more_ids, more in blocks:
        more_ids, more, skip = more_ids[skip:], more[skip:], max(0, skip - len(more_ids))
        ids, x = ids + more_ids, more if x is None else np.concatenate([x, more])
        whole = len(ids) // size * size
        for first in range(0, whole, size):
            yield ids[first : first + size], x[first : first + size]
        ids, x = ids[whole:], x[whole:]
    if ids:
        yield ids, x
