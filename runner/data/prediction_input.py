"""A prediction's input file or folder, as a stream of encoded batches."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from macml.runner.codec import new_rows
from macml.runner.codec.inputs import (
    Description,
    conform,
    is_single,
    tokenizer_of,
)
from macml.runner.codec.new_rows import cells_of
from macml.runner.codec.pictures import decode_batch
from macml.runner.codec.reading import Dialect, Notes, Reading, find_column, id_column
from macml.runner.codec.text_cells import text_of
from macml.runner.data.arrays import pick
from macml.runner.data.disk import image_files
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.array_files import read_arrays
from macml.runner.data.tabular.table_file import TableFile, read_text
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

Block = tuple[list[str], Any]
ARRAY_SUFFIXES = (".npy", ".npz", "-ubyte", "-ubyte.gz", ".idx")


@dataclass(frozen=True)
class Input:
    rows: int | None
    fingerprint: str
    batches: Callable[[int], Iterator[Block]]
    """Ids and model inputs, in input order, from the given row on."""
    unanswered: np.ndarray | None = None
    """The rows whose output is to be left empty."""
    truth: np.ndarray | None = None
    """The right answer for each row, if the input holds them, with NaN where it does not."""


def open_input(
    path: Path, description: Description, batch_size: int, keys: Mapping[str, Any] | None = None
) -> Input:
    """`keys` are the `data.` keys of this prediction, which beat what training stored."""
    if not path.exists():
        raise BadInput(f"The input {path} does not exist.")
    kind, key = description["kind"], image_files.listing_key([str(path)])
    if kind in ("images", "arrays") and path.name.lower().endswith(ARRAY_SUFFIXES):
        return _open_arrays(path, description, batch_size, key)
    if kind == "arrays":
        raise BadInput(
            f"This model was trained on arrays, so its input must be an .npy or .npz file, not {path}."
        )
    if kind == "images":
        return _open_files(path, description, batch_size)
    reading = Reading.of_run(description["encoding"])
    # Where the header lay, and on which sheet, says nothing about another file.
    stored = dataclasses.replace(
        reading.said, delimiter=None, sheet=None, header_row=0 if reading.unnamed else None
    )
    said = dataclasses.replace(stored, **keys or {})
    if kind == "text" and path.suffix.lower() != ".xlsx" and (path.is_dir() or is_archive(path)):
        return _open_files(path, description, batch_size, said.encoding)
    is_lines = kind == "text" and path.suffix.lower() == ".txt"
    return (_open_lines if is_lines else _open_table)(path, description, said, batch_size, key)


def _open_arrays(path: Path, description: Description, batch_size: int, key: str) -> Input:
    arrays, spec = read_arrays(path), description["inputs"]
    if is_single(spec):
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
            raw = part["x"] if is_single(spec) else list(part.values()) if isinstance(spec, list) else part
            x = conform(raw, spec, description["kind"], str(path), first)
            if is_single(spec) and len(x) != last - first:
                raise BadInput(f"{path} does not hold examples of shape {tuple(spec['shape'])}.")
            yield [str(index) for index in range(first, last)], x

    return Input(rows, key, batches)


def _open_files(path: Path, description: Description, batch_size: int, encoding: str | None = None) -> Input:
    is_text, notes = description["kind"] == "text", Notes()
    folder = unpack(path) if is_archive(path) else path
    if folder.is_dir():
        paths = list(image_files.find_files(str(folder), (".txt",) if is_text else image_files.SUFFIXES))
    else:
        folder, paths = path.parent, [str(path)]
    if not paths:
        raise BadInput(f"{path} holds no {'.txt files' if is_text else 'images'}.")

    def batches(start: int) -> Iterator[Block]:
        tokenizer = tokenizer_of(description) if is_text else None
        for first in range(start, len(paths), batch_size):
            chosen = [Path(file) for file in paths[first : first + batch_size]]
            x = (
                tokenizer.encode([read_text(file, encoding, notes) for file in chosen])
                if tokenizer
                else decode_batch(chosen, description["inputs"]["shape"])
            )
            yield [str(file.relative_to(folder)) for file in chosen], x

    return Input(len(paths), image_files.listing_key(paths), batches)


def _open_lines(path: Path, description: Description, said: Dialect, batch_size: int, key: str) -> Input:
    """One text a line, with the line's number as its id."""
    lines = io.StringIO(read_text(path, said.encoding), newline=None).read().rstrip().split("\n")
    is_blank = np.array([not line.strip() for line in lines])
    if is_blank.all():
        raise BadInput(f"{path} has no rows.")
    places = np.where(is_blank, -1, np.arange(len(lines)))
    ids = pa.array(np.arange(1, len(lines) + 1))
    return _rows_input(ids, _Texts(pa.array(lines), description), places, None, description, batch_size, key)


def _open_table(path: Path, description: Description, said: Dialect, batch_size: int, key: str) -> Input:
    encoding, kind, notes = description["encoding"], description["kind"], Notes()
    reading = Reading.of_run(encoding)
    names = (
        [encoding.get("text") or "text"]
        if kind == "text"
        else [step["name"] for step in encoding["features"]]
    )
    file = TableFile(path, said, names, notes, reading, reading.format)
    whole = file.read()
    # pandas saves the places of such columns as a header.
    if (
        not file.has_header
        and len(names) > 1
        and text_of(whole.iloc[0]).to_pylist() in (names, list(whole.columns))
    ):
        tell(f"Taking row {whole.index[0]} of {path.name} for a header, since it numbers the columns.")
        whole, file.empty = whole.iloc[1:], file.empty[1:]
    if not file.has_header and len(whole.columns) == reading.unnamed - len(reading.targets):
        whole.columns = [name for name in map(str, range(reading.unnamed)) if name not in reading.targets]
    elif not file.has_header and reading.unnamed not in (0, len(whole.columns)):
        raise BadInput(
            f"{path} has {len(whole.columns)} columns and no header. It needs the {reading.unnamed} of the training "
            "file, with or without the target."
        )
    frame, filled = whole[~file.empty] if file.empty.any() else whole, np.flatnonzero(~file.empty)
    if frame.empty:
        raise BadInput(f"{path} has no rows.")
    cells = cells_of(frame, str(path), said, file.delimiter, notes, reading.format, trained=reading)
    if kind == "text":
        texts = text_of(frame[find_column(names[0], frame.columns, "The text column", str(path))])
        rows = new_rows.NewRows(_Texts(texts, description), np.arange(len(frame)), np.arange(len(frame)))
    else:
        rows = (new_rows.of_table if kind == "table" else new_rows.of_series)(frame, cells, encoding, notes)

    places, truth = np.full(len(whole), -1), None
    places[filled] = rows.places
    if (targets := new_rows.truth(frame, cells, description, notes)) is not None:
        truth = np.full((len(whole), *targets.shape[1:]), np.nan)
        truth[filled[rows.answer_rows >= 0]] = targets[rows.answer_rows[rows.answer_rows >= 0]]
    own = id_column(encoding.get("id"), whole.columns)
    ids = text_of(whole[own]) if own else pa.array(np.arange(len(whole)))
    return _rows_input(ids, rows.x, places, truth, description, batch_size, key)


class _Texts:
    def __init__(self, texts: pa.Array, description: Description) -> None:
        self._texts, self._tokenizer = texts, tokenizer_of(description)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._tokenizer.encode(self._texts.take(rows).to_pylist())


def _rows_input(
    ids: pa.Array,
    x: Any,
    places: np.ndarray,
    truth: np.ndarray | None,
    description: Description,
    batch_size: int,
    key: str,
) -> Input:
    """`places` has each row's place in `x`, or -1 for a row that can have no answer."""
    if "reading" not in description["encoding"]:  # Format 1 writes no row for those.
        kept = np.flatnonzero(places >= 0)
        ids, places, truth = ids.take(kept), places[kept], None if truth is None else truth[kept]
    if (unanswered := places < 0).any():
        window = description["encoding"].get("window")
        why = f"are empty, undated or not at the end of a window of {window} rows" if window else "are empty"
        tell(f"Rows that {why} get an empty answer: {unanswered.sum():,}.")
        places = np.where(unanswered, places.max(), places)

    def batches(start: int) -> Iterator[Block]:
        for first in range(start, len(places), batch_size):
            rows = slice(first, first + batch_size)
            yield [str(own) for own in ids[rows].to_pylist()], x[places[rows]]

    return Input(len(places), key, batches, unanswered, truth)
