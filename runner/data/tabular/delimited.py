"""Delimited text as a frame of text cells. Arrow parses it, and the code here names the row that it cannot."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from macml.runner.codec.text_cells import TEXT, clean
from macml.runner.data.tabular.layout import SPACES, Layout, tabbed
from macml.runner.errors import BadInput

_BLOCK = 1 << 20
_LONGEST_CELL = 1 << 26
_BLANK = "".join(letter for letter in map(chr, range(0x3001)) if letter.isspace()) + "\ufeff\u200b"
_HALF_QUOTED = re.compile(r'(?<![^\t\r\n])"(?![^"\t\r\n]*(?:""[^"\t\r\n]*)*"(?![^\t\r\n]))[^\t\r\n]*')


class StrayQuote(BadInput):
    """Raised for a row with a quote that is never closed."""

    pass


def with_plain_quotes(text: str) -> str:
    """Escape the quotes in tabbed text from a program that never quotes, so that a quote at a cell's start is
    just a character.
    """
    return _HALF_QUOTED.sub(lambda cell: '"{}"'.format(cell[0].replace('"', '""')), text)


def parse(
    text: str, delimiter: str, layout: Layout, where: object, before: int = 0
) -> tuple[pd.DataFrame, dict[int, int]]:
    """Parse delimited text into a frame of the rows below the header, indexed by their number in the file.

    Also return the number of cells of each row that is shorter than the header. `before` counts the file's
    rows above this text.
    """
    text = text if text.isascii() else unicodedata.normalize("NFC", text)
    if delimiter == SPACES:
        text = "".join(map(tabbed, io.StringIO(text, newline="")))
        delimiter = "\t"
    if '"' in text and f'{delimiter} "' in text:  # Arrow sees a quote only at the very start of a cell.
        gap = re.escape(delimiter)
        text = re.sub(rf'(?<![^{gap}\r\n]) *("[^"]*(?:""[^"]*)*")', r"\1", text)
    try:
        try:
            table, odd = _arrow_table(text, delimiter, layout.width, _BLOCK)
        except pa.ArrowInvalid:  # A row must fit in a block.
            table, odd = _arrow_table(text, delimiter, layout.width, _LONGEST_CELL)
    except pa.ArrowInvalid as error:
        _check_quotes(text, delimiter, layout.skip, where, before)
        raise BadInput(f"{where} cannot be read as a table ({error}). Save it again.") from None
    count = len(table) + len(odd)
    if '"' in text and count < max(text.count("\n"), text.count("\r")):
        _check_quotes(text, delimiter, layout.skip, where, before)
    cells = {place: pd.array(_trimmed(column), TEXT) for place, column in enumerate(table.columns)}
    lines = pd.RangeIndex(before + 1, before + count + 1).delete([line - 1 for line in odd])
    frame = pd.DataFrame(cells, index=lines).loc[layout.skip + 1 :]
    below = {before + line: row for line, row in odd.items() if before + line > layout.skip}
    return _with_odd_rows(frame, below, delimiter, layout, where)


def _arrow_table(text: str, delimiter: str, width: int, block: int) -> tuple[pa.Table, dict[int, str]]:
    """Parse text with Arrow, and return the rows that have `width` cells, and the text of the others by row number."""
    odd = {}
    names = [str(place) for place in range(width)]

    def set_aside(row: Any) -> str:
        """Keep the text of a row with another number of cells, and tell Arrow to skip it."""
        odd[row.number] = row.text
        return "skip"

    table = arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        # Only a single thread knows the number of a row.
        arrow_csv.ReadOptions(use_threads=False, block_size=block, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    return table, odd


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip whitespace from each cell.

    Most chunks hold nothing but visible ASCII, which is much quicker to see than to trim.
    """
    is_plain = [
        np.frombuffer(chunk.buffers()[2] or b"", np.int8).min(initial=127) > 32 for chunk in column.chunks
    ]
    chunks = zip(column.chunks, is_plain, strict=True)
    return pa.chunked_array(
        [chunk if plain else pc.utf8_trim(chunk, _BLANK) for chunk, plain in chunks], pa.string()
    )


def _with_odd_rows(
    frame: pd.DataFrame, odd: dict[int, str], delimiter: str, layout: Layout, where: object
) -> tuple[pd.DataFrame, dict[int, int]]:
    """Pad the rows that Arrow skipped and merge them into the frame, and return it with the cell count of
    each short row.

    A row that is longer than the header raises BadInput.
    """
    width = len(layout.header)
    csv.field_size_limit(_LONGEST_CELL)
    rows = {line: [*map(clean, next(csv.reader([row], delimiter=delimiter)))] for line, row in odd.items()}
    long = {line: len(cells) for line, cells in rows.items() if any(cells[width:]) and cells[0][:1] != "#"}
    if layout.width > width:
        long |= dict.fromkeys(frame.index[(frame.iloc[:, width:] != "").any(axis=1)][:1], layout.width)
    if long:
        raise BadInput(
            f"{where}, row {min(long)}, has {long[min(long)]} cells, but the header has {width}. "
            "Put quotes around any cell that holds the delimiter."
        )
    short = dict.fromkeys(frame.index, layout.width) if layout.width < width else {}
    short |= {line: len(cells) for line, cells in rows.items() if len(cells) < width or any(cells[width:])}
    if layout.width != width:
        frame = frame.reindex(columns=range(width), fill_value="").astype(TEXT)
    if rows:
        padded = [(cells + [""] * width)[:width] for cells in rows.values()]
        frame = pd.concat([frame, pd.DataFrame(padded, index=list(rows)).astype(TEXT)]).sort_index()
    return frame, {line: 1 if count > width else count for line, count in short.items()}


def _check_quotes(text: str, delimiter: str, skip: int, where: object, row: int) -> None:
    """Raise StrayQuote, with the row, if a cell runs over several lines because its quote is not closed.

    Arrow would let an unclosed quote swallow the rows below it.
    """
    csv.field_size_limit(_LONGEST_CELL)
    # In a TSV file a quote is often just a character, so only the others are held to the standard.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=delimiter != "\t")
    while True:
        row = row + 1
        before = reader.line_num
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if delimiter == "\t" and reader.line_num > before + 1 and any("\t" in cell for cell in cells):
                raise csv.Error("a quote runs on into the next rows")
        except csv.Error as error:
            if row > skip:
                raise StrayQuote(
                    f"{where}, row {row}, has a stray quote ({error}). Close or double it."
                ) from None
