"""A table's file as a frame: delimited text, JSON Lines, an Excel workbook or Parquet."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from macml.configs.spelling import suggestion
from macml.runner.codec import subheaders
from macml.runner.codec.reading import FORMAT, Dialect, Notes, Reading, column_named
from macml.runner.codec.text_cells import TEXT, clean, flags, text_of, typed_numbers
from macml.runner.data.tabular import delimited, footnotes, layout, text_file
from macml.runner.data.tabular.layout import HEAD_ROWS, Layout
from macml.runner.data.tabular.text_file import NeedsWhole, check_size, read_text
from macml.runner.errors import BadInput

PIECE_ROWS = 50_000
_HEAD_LETTERS = 1 << 20
_ACCOUNTING_DASH = " -   "


class TableFile:
    """A table in any supported format, read whole or in pieces.

    `expected` names columns that the header should hold. `trained` is given for a prediction's input.
    """

    def __init__(
        self,
        path: Path,
        dialect: Dialect,
        expected: Sequence[str] = (),
        notes: Notes | None = None,
        trained: Reading | None = None,
        format: int = FORMAT,
    ) -> None:
        """Keep the path and how to read it. The file is not opened yet."""
        self.path = path
        self.delimiter = ""
        self.has_header = True
        self.empty = np.zeros(0, bool)
        """Which of the rows hold nothing. Only a prediction's input keeps such rows."""
        self.subheaders: list[subheaders.Subheader] = []
        """The rows below the header that were left out, such as a row of units."""
        self.accounting_columns: set[str] = set()
        """The columns in which a dash is padded as Excel pads its accounting zero."""
        self._dialect = dialect
        self._expected = expected
        self._notes = notes or Notes()
        self._trained = trained
        self._format = format

    def read(self) -> pd.DataFrame:
        """Read the whole table into a frame that is indexed by each row's number in the file, as a spreadsheet counts."""
        readers = {b"PAR1": lambda: next(self._read_parquet(None)), b"PK\x03\x04": self._read_workbook}
        frame = readers.get(self._magic(), self._read_text_table)()
        if frame.empty:
            raise BadInput(f"{self.path} has no rows below its header.")
        if len(self.empty) != len(frame):
            self.empty = np.zeros(len(frame), bool)
        return frame

    def pieces(self) -> Iterator[pd.DataFrame]:
        """Yield the table's rows as frames of a few megabytes each, or raise NeedsWhole.

        `empty` is the latest piece's.
        """
        if (magic := self._magic()) == b"PK\x03\x04":
            raise NeedsWhole
        for frame in self._read_parquet(PIECE_ROWS) if magic == b"PAR1" else self._pieces_of_text():
            if len(self.empty) != len(frame):
                self.empty = np.zeros(len(frame), bool)
            if self.empty.all():
                raise NeedsWhole
            yield frame

    def has_columns(self) -> bool:
        """Return whether a text file is laid out as the training table was, and is not just one text in each line."""
        assert self._trained is not None
        head = text_file.head(self.path, self._dialect.encoding, _HEAD_LETTERS)
        if self._is_json(head):
            return True
        if not head.strip():
            return False
        delimiter, shape = self._layout(head)
        if self._trained.unnamed:
            return delimiter == self._trained.delimiter and shape.width == self._trained.unnamed
        return (
            shape.is_expected
            and (len(shape.header) > 1 or shape.skip == 1)
            and (delimiter != layout.SPACES or self._trained.delimiter == layout.SPACES)
        )

    def _magic(self) -> bytes:
        """Return the file's first four bytes, which tell its format.

        Raise BadInput if it is unreadable or an old workbook.
        """
        try:
            with self.path.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise BadInput(f"{self.path} cannot be read as a table: {error.strerror}.") from None
        if magic == b"\xd0\xcf\x11\xe0":
            raise BadInput(f"{self.path} is an old or a locked workbook. Save it as .xlsx or CSV.")
        return magic

    def _is_json(self, text: str) -> bool:
        """Return whether the file is JSON, by its suffix or by how its text starts."""
        return self.path.suffix.lower() in (".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))

    def _read_text_table(self) -> pd.DataFrame:
        """Read the whole file as JSON or as delimited text, and return its rows of data."""
        text = read_text(self.path, self._dialect.encoding, self._notes)
        if self._is_json(text):
            return self._parse_json(text)
        text = self._tidied(text)
        self.delimiter, shape = self._layout(text)
        frame, short = self._parse(text, shape)
        self.accounting_columns = self._find_accounting_columns(text[:_HEAD_LETTERS], shape)
        return self._data_rows(frame, shape, short)

    def _find_accounting_columns(self, head: str, shape: Layout) -> set[str]:
        """Return the columns that have Excel's accounting zero with no currency, which only its padding shows."""
        found: set[str] = set()
        if _ACCOUNTING_DASH in head:
            with contextlib.suppress(csv.Error):
                for row in csv.reader(io.StringIO(head, newline=""), delimiter=self.delimiter):
                    cells = zip(shape.header, row, strict=False)
                    found.update(name for name, cell in cells if cell == _ACCOUNTING_DASH)
        return found

    def _pieces_of_text(self) -> Iterator[pd.DataFrame]:
        """Yield the rows of a JSON Lines or delimited file in pieces, or raise NeedsWhole."""
        head = text_file.head(self.path, self._dialect.encoding, _HEAD_LETTERS)
        if self._is_json(head):
            yield from self._pieces_of_json(head)
            return
        self.delimiter, shape = self._layout(self._tidied(head))
        before = 0
        for text, is_last in text_file.pieces(self.path, self._dialect.encoding, self._notes, self.delimiter):
            frame, short = self._parse(self._tidied(text, is_last), shape, before)
            body = self._data_rows(frame, shape, short, is_last, has_top=not before)
            # Whether it is a total depends on all the rows above it.
            if before and is_last and any(map(footnotes.TOTAL.fullmatch, body.iloc[-10:, 0])):
                raise NeedsWhole
            yield body
            before = frame.index[-1]

    def _pieces_of_json(self, head: str) -> Iterator[pd.DataFrame]:
        """Yield the records of a JSON Lines file in pieces, or raise NeedsWhole if the first piece does not
        show all columns.
        """
        if head.lstrip().startswith("["):
            raise NeedsWhole
        before = 0
        names = None
        for text, _ in text_file.pieces(self.path, self._dialect.encoding, self._notes):
            frame = self._parse_json(text, before)
            names = frame.columns if names is None else names
            # A record may leave out a key, so only all of them show what the columns are.
            if not set(frame.columns) <= set(names) or None in (
                column_named(name, names) for name in self._expected
            ):
                raise NeedsWhole
            yield frame.reindex(columns=names)
            before += sum(1 for _ in io.StringIO(text, newline=None))

    def _tidied(self, text: str, is_last: bool = True) -> str:
        """Return the text without NUL padding, doubled line ends and trailing blank lines.

        Raise BadInput if it is binary.
        """
        if text.count("\0", 0, 4096) > min(len(text), 4096) / 20:
            raise BadInput(
                f"{self.path} is not text. Save the table as CSV, .xlsx, JSON Lines or Parquet. "
                "If it is UTF-16 with no byte order mark, set data.encoding=utf-16-le."
            )
        if self._format > 1:
            text = text.replace("\0", "") if "\0" in text else text  # Fixed-width exports pad with it.
        if "\r" in text:
            text = text.replace("\r\r\n", "\r\n")
        if is_last and (not text.endswith("\n") or text[-4:].replace("\r", "").endswith("\n\n")):
            text = text.rstrip("\r\n\x1a") + "\n"
        return text

    def _layout(self, text: str) -> tuple[str, Layout]:
        """Detect the delimiter and the header from the first lines of the text, or raise BadInput if it is empty."""
        said = self._dialect
        lines = io.StringIO(text[:_HEAD_LETTERS], newline="")
        head = list(itertools.islice(lines, HEAD_ROWS + (said.header_row or 0)))
        likely = self._trained.delimiter if self._trained else ""
        found = layout.of_lines(head, said.delimiter, said.header_row, self._expected, likely)
        if found is None:
            raise BadInput(f"{self.path} is empty.")
        return found

    def _parse(self, text: str, shape: Layout, before: int = 0) -> tuple[pd.DataFrame, dict[int, int]]:
        """Parse delimited text into a frame, with the cell counts of its short rows.

        In a TSV file, a stray quote is taken as a plain character.
        """
        try:
            return delimited.parse(text, self.delimiter, shape, self.path, before)
        except delimited.StrayQuote:
            if self.delimiter != "\t" or self._format < 3:
                raise
        return delimited.parse(delimited.with_plain_quotes(text), self.delimiter, shape, self.path, before)

    def _data_rows(
        self,
        frame: pd.DataFrame,
        shape: Layout,
        short: dict[int, int],
        has_foot: bool = True,
        has_top: bool = True,
    ) -> pd.DataFrame:
        """Name the frame's columns, and drop its totals, notes, empty rows and unnamed columns.

        Raise BadInput for a short row.
        """
        header = shape.header
        name = self.path.name
        if repeated := [each for each, count in Counter(header).items() if each and count > 1]:
            raise BadInput(f"{self.path} has two columns named {repeated[0]}. Rename one.")
        self.has_header = shape.has_header
        if not shape.has_header and self._dialect.header_row is None:
            self._notes.warn(
                f"{name} has no header, so its columns are named 0 to {len(header) - 1}. "
                "Set data.header_row=1 if its first row does hold the names."
            )
        needed = max(place for place, each in enumerate(header) if each) + 1
        frame = frame.set_axis(header, axis=1)
        if has_top and shape.has_header and self._format > 3:
            frame = self._without_subheaders(frame)
        is_short = frame.index.isin([line for line, count in short.items() if count < needed])
        empty, remarks = footnotes.find(
            frame,
            is_short,
            self._trained is not None,
            self._format,
            lambda row, cell: self._notes.warn(
                f"Leaving out row {row} of {name}, a total or a note: {cell[:40]}"
            ),
            has_foot,
        )
        if (broken := is_short & ~empty & ~remarks).any():
            line = frame.index[broken.argmax()]
            raise BadInput(
                f"{self.path}, row {line}, has {short[line]} cells, but the header has {needed}. "
                "Complete the row, with empty cells for what is unknown, or remove it."
            )
        kept = ~remarks if self._trained and self._format > 1 else ~remarks & ~empty
        frame = frame if kept.all() else frame[kept]
        self.empty = empty[kept]
        unnamed = [frame.iloc[:, place] for place, each in enumerate(header) if not each]
        if any(flags(pc.not_equal(text_of(column), "")).any() for column in unnamed):
            self._notes.warn(f"Leaving out the columns of {name} that have no name.")
        return frame.loc[:, [bool(each) for each in header]] if unnamed else frame

    def _without_subheaders(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Leave out a row of units or a second header, and say so. Raise BadInput if training had other units."""
        self.subheaders = subheaders.find(frame)
        known = self._trained.subheaders if self._trained else []
        subheaders.require_same(self.subheaders, known, self.path)
        count = max(len(self.subheaders), subheaders.count_known(frame, known))
        for place in range(count):
            cells = ", ".join(filter(None, text_of(frame.iloc[place]).to_pylist()))
            self._notes.warn(
                f"Leaving out row {frame.index[place]} of {self.path.name}, a row of units or a second header: "
                f"{cells[:60]}"
            )
        return frame.iloc[count:] if count else frame

    def _parse_json(self, text: str, before: int = 0) -> pd.DataFrame:
        """Parse a JSON array of objects, or one object in each line, into a frame that is indexed by row number."""
        records = {}
        line = 0
        try:
            if text.lstrip().startswith("["):
                records = dict(enumerate(json.loads(text), 1))
            else:
                for line, row in enumerate(io.StringIO(text, newline=None), before + 1):
                    if row.strip():
                        records[line] = json.loads(row)
        except (ValueError, RecursionError) as error:
            raise BadInput(
                f"{self.path}, row {line or getattr(error, 'lineno', 1)}, is not JSON "
                f"({getattr(error, 'msg', 'too deep')}). Write one whole object on each line."
            ) from None
        if odd := [line for line, record in records.items() if not isinstance(record, dict)]:
            raise BadInput(f"{self.path}, row {odd[0]}, is not a JSON object. Write one object for each row.")
        rows = list(records.values())
        nested = any(isinstance(cell, dict) for row in rows[:1] for cell in row.values())
        frame = pd.json_normalize(rows) if nested else pd.DataFrame(rows, dtype=object)
        return frame.set_axis(list(records)).rename(columns=clean)

    def _read_workbook(self) -> pd.DataFrame:
        """Read the chosen sheet of an .xlsx workbook, or else the first with the expected columns, and return
        its rows of data.
        """
        try:
            with zipfile.ZipFile(self.path) as archive:
                check_size(self.path, sum(member.file_size for member in archive.infolist()))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About styles, which are not read.
                sheets = pd.read_excel(
                    self.path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
                )
        except BadInput:
            raise
        except Exception as error:  # A damaged workbook raises whatever its XML runs into.
            raise BadInput(
                f"{self.path} is an archive, but no sound .xlsx workbook ({error}). Save the table as .xlsx or CSV."
            ) from None
        said = self._dialect
        if said.sheet is not None and said.sheet not in sheets:
            raise BadInput(f"{self.path} has no sheet {said.sheet}.{suggestion(said.sheet, sheets)}")
        shapes = {}
        for name in sheets if said.sheet is None else [said.sheet]:
            top = sheets[name].head(HEAD_ROWS + (said.header_row or 0))
            head = [text_of(row).to_pylist() for _, row in top.iterrows()]
            if shape := layout.of_rows(head, said.header_row, self._expected):
                shapes[name] = shape
        if not shapes:
            raise BadInput(f"{self.path} is empty.")
        name = max(shapes, key=lambda name: shapes[name].is_expected)
        if len(shapes) > 1:
            self._notes.warn(f"Reading the sheet {name} of {self.path.name}. data.sheet names another.")
        frame = sheets[name].set_axis(sheets[name].index + 1)
        return self._data_rows(frame.iloc[shapes[name].skip :], shapes[name], {})

    def _read_parquet(self, rows: int | None) -> Iterator[pd.DataFrame]:
        """Yield a Parquet file as frames of `rows` rows each, or with None as one frame."""
        from pyarrow import parquet

        first = 1
        try:
            file = parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False)
            for table in file.iter_batches(rows) if rows else [file.read()]:
                frame = table.to_pandas(ignore_metadata=True)
                indices = [name for name in frame.columns if name.startswith("__index_level_")]
                frame = frame.set_axis(range(first, first + len(frame))).drop(columns=indices)
                first += len(frame)
                for name in [name for name, column in frame.items() if typed_numbers(column) is None]:
                    frame[name] = pd.array(text_of(frame[name]), TEXT)
                yield frame
        except (pa.ArrowException, OSError) as error:
            raise BadInput(f"{self.path} is a damaged Parquet file ({error}). Save it again.") from None
