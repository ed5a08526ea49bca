"""Reads CSV, TSV and Parquet files as people save them, a chunk at a time, keeping each row's number."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pandas as pd

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

DELIMITERS = "\t;|,"
CHUNK_ROWS = 4096
HEAD_LINES = 200
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?|average:?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """What the user said about the file. `None` leaves it to be found."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    date_format: str | None = None


def clean(text: str) -> str:
    return (
        text.strip() if text.isascii() else unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b")
    )


def _loose(name: str) -> str:
    return re.sub(r"[\s_]+", " ", clean(name)).casefold()


def find_column(name: Any, columns: Iterable[str], key: str, where: str) -> str:
    """The column of that name, whatever its case and spacing."""
    names = list(columns)
    if str(name) in names:
        return str(name)
    matches = [column for column in names if _loose(column) == _loose(str(name))]
    if len(matches) != 1:
        raise BadInput(f"{key} is {name}, but {where} has no such column.{suggestion(str(name), names, 40)}")
    return matches[0]


class TableFile:
    """`expected` names columns that the header should hold, which tells it from a title above it."""

    def __init__(self, path: Path, dialect: Dialect, expected: Sequence[str] = ()) -> None:
        self.path, self.delimiter = path, ""
        self._told: set[str] = set()
        try:
            with path.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise BadInput(f"{path} cannot be read as a table: {error.strerror}.") from None
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise BadInput(f"{path} is a workbook or an archive. Save the table as CSV.")
        self._parquet, self._gzip = magic == b"PAR1", magic[:2] == b"\x1f\x8b"
        if self._parquet:
            return
        try:
            self._encoding = dialect.encoding or self._find_encoding()
            with self._open() as text:
                head = list(itertools.islice(text, HEAD_LINES + (dialect.header_row or 0)))
        except (LookupError, UnicodeError) as error:
            raise BadInput(f"{path} cannot be decoded ({error}). Set data.encoding.") from None
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"{path} is damaged ({error}). Save it again.") from None
        self.delimiter, self._header_line, self._header = _layout(head, dialect, expected, path)
        if repeated := [name for name, count in Counter(self._header).items() if name and count > 1]:
            raise BadInput(f"{path} has two columns named {repeated[0]}. Rename one.")

    def read(self) -> pd.DataFrame:
        chunks = list(self.chunks())
        if not chunks:
            raise BadInput(f"{self.path} has no rows below its header.")
        return pd.concat(chunks)

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Frames indexed by the row's number in the file. Text files give cells of text."""
        if self._parquet:
            yield from self._parquet_chunks()
            return
        named = [index for index, name in enumerate(self._header) if name]
        rows = self._rows()
        while block := list(itertools.islice(rows, CHUNK_ROWS)):
            lines, cells = zip(*block, strict=True)
            frame = pd.DataFrame(list(cells), index=list(lines), dtype=object)
            if any((frame[index] != "").any() for index in frame.columns if index not in named):
                self._tell(f"Leaving out the columns of {self.path.name} that have no name.")
            yield frame[named].set_axis([self._header[index] for index in named], axis=1)

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            tell(message)

    def _bytes(self) -> IO[bytes]:
        return gzip.open(self.path) if self._gzip else self.path.open("rb")  # type: ignore[return-value]

    def _open(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), self._encoding, newline="")

    def _find_encoding(self) -> str:
        with self._bytes() as file:
            block = file.read(1 << 20)
            for mark, name in (
                (codecs.BOM_UTF32_LE, "utf-32"),
                (codecs.BOM_UTF16_LE, "utf-16"),
                (codecs.BOM_UTF16_BE, "utf-16"),
            ):
                if block.startswith(mark):
                    return name
            if block.count(0) > len(block) / 4:
                return "utf-16-le" if block[1::2].count(0) > block[::2].count(0) else "utf-16-be"
            decoder = codecs.getincrementaldecoder("utf-8")()
            try:
                while block:
                    decoder.decode(block)
                    block = file.read(1 << 20)
                return "utf-8-sig"
            except UnicodeDecodeError:
                name = _legacy_encoding(block)
        self._tell(
            f"{self.path.name} is not UTF-8, so it is read as {name}. Set data.encoding if that is wrong."
        )
        return name

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self._header)
        needed = max(index for index, name in enumerate(self._header) if name) + 1
        # A total or a note is only known to be one when no ordinary row follows it.
        doubtful: list[tuple[int, list[str]]] = []
        for line, cells in self._records():
            if not any(cells) or cells[:width] == self._header:
                continue
            if any(cells[width:]):
                raise BadInput(
                    f"{self.path}, row {line}, has {len(cells)} cells, but the header has {width}. "
                    f"Put quotes around any cell that holds {self.delimiter!r}."
                )
            note = needed > 2 and cells[0] and not any(cells[1:])
            if note or len(cells) < needed or (len(cells[0]) < 14 and TOTAL.fullmatch(cells[0])):
                doubtful.append((line, cells))
                continue
            for earlier in doubtful:
                yield from self._settle(*earlier, needed, at_end=False)
            doubtful = []
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]
        for earlier in doubtful:
            yield from self._settle(*earlier, needed, at_end=True)

    def _settle(
        self, line: int, cells: list[str], needed: int, at_end: bool
    ) -> Iterator[tuple[int, list[str]]]:
        words = not any(cells[1:]) and re.search(r"[^\W\d].* ", cells[0])
        if cells[0].startswith("#") or (at_end and (words or TOTAL.fullmatch(cells[0]))):
            self._tell(f"Leaving out row {line} of {self.path.name}, a total or a note: {cells[0][:40]}")
        elif len(cells) < needed:
            raise BadInput(
                f"{self.path}, row {line}, has {len(cells)} cells, but the header has {needed}. "
                "Complete the row, with empty cells for what is unknown, or remove it."
            )
        else:
            yield line, (cells + [""] * len(self._header))[: len(self._header)]

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(1 << 26)
        with self._open() as text:
            body = itertools.islice(text, self._header_line, None)
            # In a TSV file a quote is often just a character, so only the others are held to the standard.
            reader = csv.reader(
                body, delimiter=self.delimiter, skipinitialspace=True, strict=self.delimiter != "\t"
            )
            line = self._header_line + 1
            try:
                for cells in reader:
                    after = self._header_line + reader.line_num + 1
                    if after > line + 1 and self.delimiter == "\t" and any("\t" in cell for cell in cells):
                        raise csv.Error("a quote runs on into the next rows")
                    yield line, [clean(cell) for cell in cells]
                    line = after
            except csv.Error as error:
                raise BadInput(
                    f"{self.path}, row {line}, has a stray quote ({error}). Close or double it."
                ) from None
            except (UnicodeError, OSError, EOFError, zlib.error) as error:
                raise BadInput(
                    f"{self.path} cannot be read from row {line} ({error}). Check data.encoding."
                ) from None

    def _parquet_chunks(self) -> Iterator[pd.DataFrame]:
        import pyarrow
        from pyarrow import parquet

        first = 1
        try:
            for batch in parquet.ParquetFile(self.path).iter_batches(CHUNK_ROWS):
                frame = batch.to_pandas(ignore_metadata=True).set_axis(range(first, first + len(batch)))
                first += len(batch)
                yield frame.drop(
                    columns=[name for name in frame.columns if name.startswith("__index_level_")]
                )
        except (pyarrow.ArrowException, OSError) as error:
            raise BadInput(f"{self.path} is a damaged Parquet file ({error}). Save it again.") from None


def _legacy_encoding(block: bytes) -> str:
    """Excel's two Western encodings where they give plausible words, since detection is weak on a few accents."""
    import charset_normalizer

    if not re.search(rb"[\x80-\xff]{4}", block):

        def plausible(name: str) -> int:
            return len(
                re.findall(
                    r"[à-öø-ÿß€£°µ]|(?<![a-z])[ÄÖÜÉÅØ]|(?<=[a-z])\u2019", block.decode(name, "replace")
                )
            )

        return max(("cp1252", "mac_roman"), key=plausible)
    best = charset_normalizer.from_bytes(block).best()
    if best is None:
        raise UnicodeError("it is not text in any known encoding")
    return best.encoding


def _layout(
    head: list[str], dialect: Dialect, expected: Sequence[str], path: Path
) -> tuple[str, int, list[str]]:
    """The delimiter, the number of the header's last line, and its cells."""
    delimiters = {"tab": "\t", "\\t": "\t"}.get(dialect.delimiter or "", dialect.delimiter)
    if delimiters is not None and len(delimiters) != 1:
        raise BadInput(f"data.delimiter must be one character, or tab, not {delimiters}.")
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        delimiters, head = delimiters or declared[1], ["\n", *head[1:]]
    wanted = {_loose(name) for name in expected}
    candidates = []
    for delimiter in delimiters or DELIMITERS:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [clean(cell) for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        rows = [(line, cells) for line, cells in rows if any(cells) and line >= (dialect.header_row or 0)]
        if not rows:
            continue
        width, agreeing = Counter(len(cells) for _, cells in rows).most_common(1)[0]
        filled = sorted(sum(map(bool, cells)) for _, cells in rows)[len(rows) // 2]
        full = [row for row in rows if sum(map(bool, row[1])) >= max(min(2, filled), filled - 1)]
        named = [row for row in full if wanted & set(map(_loose, row[1]))]
        line, header = rows[0] if dialect.header_row else (named or full)[0]
        score = (bool(named), width > 1 and len(header) > 1, agreeing, delimiter == "," and width == 1)
        candidates.append((score, delimiter, line, header))
    if not candidates:
        raise BadInput(f"{path} is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]
