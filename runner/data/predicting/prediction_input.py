"""A prediction's input file or folder, as a stream of encoded batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from macml.runner.data.arrays import pick
from macml.runner.data.disk import image_files
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.array_files import read_arrays
from macml.runner.data.predicting.encoding import (
    Block,
    Description,
    Windows,
    conform,
    decode_images,
    dialect_of,
    is_single,
    tokenizer_of,
)
from macml.runner.data.tabular import features
from macml.runner.data.tabular.cells import Cells, as_text
from macml.runner.data.tabular.table_file import TableFile, find_column
from macml.runner.data.text import read_text
from macml.runner.errors import BadInput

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
        tokenizer = tokenizer_of(description) if is_text else None
        for first in range(start, len(paths), batch_size):
            chosen = [Path(file) for file in paths[first : first + batch_size]]
            x = (
                tokenizer.encode(list(map(read_text, chosen)))
                if tokenizer
                else decode_images(chosen, description)
            )
            yield [str(file.relative_to(folder)) for file in chosen], x

    return Input(len(paths), image_files.listing_key(paths), batches)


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
                    tokenizer_of(description).encode([line for _, line in block]),
                )
        except UnicodeError:
            raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _table_blocks(path: Path, description: Description) -> Iterator[Block]:
    encoding, kind = description["encoding"], description["kind"]
    names = (
        [encoding.get("text") or "text"]
        if kind == "text"
        else [step["name"] for step in encoding["features"]]
    )
    file = TableFile(path, dialect_of(encoding), names)
    windows = Windows(encoding) if kind == "series" else None
    cells, done = None, 0
    for frame in file.chunks():
        cells = cells or Cells.of(frame, str(path), dialect_of(encoding), file.delimiter)
        own = next((name for name in (encoding.get("id"), "id", "ID", "Id") if name in frame.columns), None)
        ids = as_text(frame[own]).tolist() if own else [str(row) for row in range(done, done + len(frame))]
        done += len(frame)
        if kind == "text":
            name = find_column(names[0], frame.columns, "The text column", str(path))
            yield ids, tokenizer_of(description).encode(as_text(frame[name]).tolist())
        elif windows is not None:
            yield from windows.ending_in(frame, cells, ids)
        else:
            yield ids, features.encode(frame, cells, encoding["features"])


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
