"""The rows of a prediction's table or text file.

All are read and encoded before the first is answered, so that a bad one is named at once. That is done piece by
piece into a temporary file, from which the batches then come.
"""

from __future__ import annotations

import io
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from macml.runner.codec import new_rows
from macml.runner.codec.description import Description
from macml.runner.codec.inputs import tokenizer_of
from macml.runner.codec.messages import Ambiguous
from macml.runner.codec.reading import Column, Dialect, Notes, Reading, find_column, id_column
from macml.runner.codec.text_cells import text_of
from macml.runner.data.tabular import text_file
from macml.runner.data.tabular.table_file import TableFile
from macml.runner.data.tabular.text_file import NeedsWhole
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell


@dataclass(frozen=True)
class _Piece:
    """A stretch of the input's rows, encoded."""

    ids: pa.Array
    x: Any
    """Encoded rows, windows or texts."""
    places: np.ndarray
    """Each row's place in `x`, or -1 for a row that can have no answer."""
    truth: np.ndarray | None = None


class EncodedRows:
    """All the encoded rows of a prediction's input, kept in a temporary file."""

    def __init__(self, pieces: Iterable[_Piece], description: Description) -> None:
        """Write each piece to the temporary file, and gather which rows have no answer and the true targets."""
        self._description = description
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._stored: list[tuple[int, int]] = []
        """Each piece's place in the file, and its number of rows."""
        gaps = []
        truths = []
        for piece in pieces:
            ids = piece.ids
            places = piece.places
            truth = piece.truth
            if "reading" not in description["encoding"]:  # Format 1 writes no row where it has no answer.
                kept = np.flatnonzero(places >= 0)
                ids = ids.take(kept)
                places = places[kept]
                truth = None if truth is None else truth[kept]
            gaps.append(places < 0)
            truths.append(truth)
            self._stored.append((self._file.tell(), len(places)))
            pickle.dump((ids, piece.x, np.where(places < 0, places.max(initial=0), places)), self._file, 5)
        self.unanswered = np.concatenate(gaps or [np.zeros(0, bool)])
        known = [truth for truth in truths if truth is not None]
        self.truth = np.concatenate(known) if known and len(known) == len(truths) else None

    def batches(self, size: int, start: int) -> Iterator[tuple[list[str], Any]]:
        """Yield the ids and model inputs of each batch from row `start` on.

        All but the last have `size` rows, wherever the pieces end.
        """
        is_text = self._description["kind"] == "text"
        names: list[str] = []
        parts = []
        for offset, count in self._stored:
            if start < count:
                self._file.seek(offset)
                ids, x, places = pickle.load(self._file)
            while start < count:
                end = min(count, start + size - len(names))
                rows = slice(start, end)
                start = end
                names += map(str, ids[rows].to_pylist())
                chosen = places[rows]
                parts.append(
                    tokenizer_of(self._description).encode(x.take(chosen).to_pylist())
                    if is_text
                    else x[chosen]
                )
                if len(names) == size:
                    yield names, np.concatenate(parts)
                    names = []
                    parts = []
            start -= count
        if names:
            yield names, np.concatenate(parts)


def read(path: Path, description: Description, said: Dialect) -> EncodedRows:
    """Read and encode every row of a prediction's table or text file, in pieces where that is safe."""
    encoding = description["encoding"]
    kind = description["kind"]
    notes = Notes()
    reading = Reading.of_run(encoding)
    names = (
        [encoding.get("text") or "text"]
        if kind == "text"
        else [step["name"] for step in encoding["features"]]
    )
    file = TableFile(path, said, names, notes, reading, reading.format)
    is_lines = (
        kind == "text" and path.suffix.lower() == ".txt" and not (encoding.get("text") and file.has_columns())
    )

    def pieces(whole: bool) -> Iterator[_Piece]:
        """Return the file's encoded pieces, or with `whole` the entire file as one piece."""
        if not is_lines:
            return _pieces_of_table(
                file, [file.read()] if whole else file.pieces(), names, description, said, notes
            )
        if whole:
            return _pieces_of_lines([(text_file.read_text(path, said.encoding, notes), True)])
        return _pieces_of_lines(text_file.pieces(path, said.encoding, notes))

    try:
        # A series must be sorted, and format 1 decides from all of a file how to read it.
        rows = EncodedRows(pieces(whole=kind == "series" or reading.format == 1), description)
    except (NeedsWhole, Ambiguous):
        rows = EncodedRows(pieces(whole=True), description)
    if rows.unanswered.all():
        raise BadInput(f"{path} has no rows.")
    if rows.unanswered.any():
        window = encoding.get("window")
        why = f"are empty, undated or not at the end of a window of {window} rows" if window else "are empty"
        tell(f"Rows that {why} get an empty prediction: {rows.unanswered.sum():,}.")
    return rows


def _pieces_of_lines(texts: Iterable[tuple[str, bool]]) -> Iterator[_Piece]:
    """Yield a piece for each stretch of a text file, with one text in each line and the line's number as its id."""
    first = 1
    for text, is_last in texts:
        plain = io.StringIO(text, newline=None).read()
        lines = (plain.rstrip() if is_last else plain.removesuffix("\n")).split("\n")
        places = np.where([bool(line.strip()) for line in lines], np.arange(len(lines)), -1)
        yield _Piece(pa.array(np.arange(first, first + len(lines))), pa.array(lines), places)
        first += len(lines)


def _pieces_of_table(
    file: TableFile,
    frames: Iterable[pd.DataFrame],
    names: list[str],
    description: Description,
    said: Dialect,
    notes: Notes,
) -> Iterator[_Piece]:
    """Encode each frame of a table as training did, and yield it with its ids and any true targets."""
    encoding = description["encoding"]
    kind = description["kind"]
    where = str(file.path)
    reading = Reading.of_run(encoding)
    unseen = new_rows.Unseen()
    first = 0
    decided: dict[str, Column] = {}
    for piece in frames:
        whole, empty = _with_column_names(file, piece, names, reading, is_first=not first)
        frame = whole[~empty] if empty.any() else whole
        filled = np.flatnonzero(~empty)
        if frame.empty:
            raise BadInput(f"{where} has no rows.")
        cells = new_rows.cells_of(frame, where, said, file.delimiter, notes, reading.format, trained=reading)
        if kind == "text":
            texts = text_of(frame[find_column(names[0], frame.columns, "The text column", where)])
            rows = new_rows.NewRows(texts, np.arange(len(frame)), np.arange(len(frame)))
        else:
            encode_rows = new_rows.of_table if kind == "table" else new_rows.of_series
            rows = encode_rows(frame, cells, encoding, unseen)

        places = np.full(len(whole), -1)
        truth = None
        places[filled] = rows.places
        if (targets := new_rows.truth(frame, cells, description, notes)) is not None:
            truth = np.full((len(whole), *targets.shape[1:]), np.nan)
            truth[filled[rows.answer_rows >= 0]] = targets[rows.answer_rows[rows.answer_rows >= 0]]
        # One piece may prove a decimal mark or an order of dates that another has taken otherwise.
        if any(decided.setdefault(name, how) != how for name, how in getattr(cells, "decided", {}).items()):
            raise NeedsWhole
        own = id_column(encoding.get("id"), whole.columns)
        ids = text_of(whole[own]) if own else pa.array(first + np.arange(len(whole)))
        yield _Piece(ids, rows.x, places, truth)
        first += len(whole)
    unseen.warn(notes)


def _with_column_names(
    file: TableFile, frame: pd.DataFrame, names: list[str], reading: Reading, is_first: bool
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the frame and which of its rows are empty. A file with no header gets the training file's column names."""
    empty = file.empty
    if file.has_header:
        return frame, empty
    # pandas saves the places of such columns as a header.
    if is_first and len(names) > 1 and text_of(frame.iloc[0]).to_pylist() in (names, list(frame.columns)):
        tell(f"Taking row {frame.index[0]} of {file.path.name} for a header, since it numbers the columns.")
        frame = frame.iloc[1:]
        empty = empty[1:]
    if len(frame.columns) == reading.unnamed - len(reading.targets):
        frame.columns = [name for name in map(str, range(reading.unnamed)) if name not in reading.targets]
    elif reading.unnamed not in (0, len(frame.columns)):
        raise BadInput(
            f"{file.path} has {len(frame.columns)} columns and no header. It needs the {reading.unnamed} of the "
            "training file, with or without the target."
        )
    return frame, empty
