"""A prediction's input file or folder, as a stream of encoded batches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from macml.runner.codec.description import Description
from macml.runner.codec.inputs import (
    conform,
    is_single,
    tokenizer_of,
)
from macml.runner.codec.pictures import decode_batch
from macml.runner.codec.reading import Notes, Reading
from macml.runner.data import prediction_rows
from macml.runner.data.arrays import find_array
from macml.runner.data.disk import image_files
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.array_files import read_arrays
from macml.runner.data.tabular.text_file import read_text
from macml.runner.errors import BadInput

Block = tuple[list[str], Any]
ARRAY_SUFFIXES = (".npy", ".npz", "-ubyte", "-ubyte.gz", ".idx")


@dataclass(frozen=True)
class Input:
    """A prediction's input, ready to be read in batches."""

    rows: int | None
    fingerprint: str
    batches: Callable[[int], Iterator[Block]]
    """Yields ids and model inputs, in input order, from the given row on."""
    unanswered: np.ndarray | None = None
    """The rows whose output is to be left empty."""
    truth: np.ndarray | None = None
    """The right answer for each row, if the input holds them, with NaN where it does not."""


def open_input(
    path: Path, description: Description, batch_size: int, keys: Mapping[str, Any] | None = None
) -> Input:
    """Open a prediction's input file or folder in the way that the trained model needs.

    `keys` are the `data.` keys of this prediction, which beat what training stored.
    """
    if not path.exists():
        raise BadInput(f"The input {path} does not exist.")
    kind = description["kind"]
    key = image_files.listing_key([str(path)])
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
    rows = prediction_rows.read(path, description, said)
    return Input(
        len(rows.unanswered), key, functools.partial(rows.batches, batch_size), rows.unanswered, rows.truth
    )


def _open_arrays(path: Path, description: Description, batch_size: int, key: str) -> Input:
    """Open an array file as a prediction's input."""
    arrays = read_arrays(path)
    spec = description["inputs"]
    if is_single(spec):
        x = next(iter(arrays.values())) if len(arrays) == 1 else find_array(arrays, "x", "train")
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
        """Yield the row numbers and the checked model inputs of each batch, from row `start` on."""
        for first in range(start, rows, batch_size):
            last = min(rows, first + batch_size)
            part = {name: array[first:last] for name, array in arrays.items()}
            raw: Any = part
            if is_single(spec):
                raw = part["x"]
            elif isinstance(spec, list):
                raw = list(part.values())
            x = conform(raw, spec, description["kind"], str(path), first)
            if is_single(spec) and len(x) != last - first:
                raise BadInput(f"{path} does not hold examples of shape {tuple(spec['shape'])}.")
            yield [str(index) for index in range(first, last)], x

    return Input(rows, key, batches)


def _open_files(path: Path, description: Description, batch_size: int, encoding: str | None = None) -> Input:
    """Open an image or text file, or a folder or archive of them, as a prediction's input."""
    is_text = description["kind"] == "text"
    notes = Notes()
    folder = unpack(path) if is_archive(path) else path
    if folder.is_dir():
        paths = list(image_files.find_files(str(folder), (".txt",) if is_text else image_files.SUFFIXES))
    else:
        folder = path.parent
        paths = [str(path)]
    if not paths:
        raise BadInput(f"{path} holds no {'.txt files' if is_text else 'images'}.")

    def batches(start: int) -> Iterator[Block]:
        """Yield the file names and the decoded images or tokens of each batch, from file `start` on."""
        tokenizer = tokenizer_of(description) if is_text else None
        for first in range(start, len(paths), batch_size):
            chosen = [Path(file) for file in paths[first : first + batch_size]]
            x = (
                tokenizer.encode([read_text(file, encoding, notes) for file in chosen])
                if tokenizer
                else decode_batch(chosen, description["inputs"]["shape"])
            )
            yield [str(file.relative_to(folder)) for file in chosen], x

    truth = _classes_of_folders(paths, folder, description.get("classes"))
    return Input(len(paths), image_files.listing_key(paths), batches, truth=truth)


def _classes_of_folders(paths: list[str], root: Path, classes: list[str] | None) -> np.ndarray | None:
    """Return the number of the class whose folder each file lies in, with NaN for a file in none.

    Only folders below `root` count, and the outermost decides, as in training. Returns None if no file has a class.
    """
    numbers = {name: number for number, name in enumerate(classes or ())}
    truth = np.full(len(paths), np.nan)
    for row, path in enumerate(paths):
        folders = Path(path).relative_to(root).parts[:-1]
        truth[row] = next((numbers[name] for name in folders if name in numbers), np.nan)
    return None if np.isnan(truth).all() else truth
