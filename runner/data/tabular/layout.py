"""Finds a table's delimiter and header from its first rows."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from macml.runner.codec.reading import loose_name
from macml.runner.codec.text_cells import MISSING_NUMBER, clean
from macml.runner.errors import BadInput

HEAD_ROWS = 200
SPACES = " "
"""The delimiter that stands for any run of spaces and tabs."""
_DELIMITERS = "\t;|," + SPACES
_NAMED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": SPACES}
_SPACED_CELL = re.compile(r'"[^"]*"(?!\S)|[^ \t\r\n]+')
_FIGURE = re.compile(r"[-+(]?[$€£¥]?[.,]?\d[-+\d.,:/ eETZ]*[%€)]?")


@dataclass(frozen=True)
class Layout:
    """Where a table's header lies, and how regular its rows are."""

    header: list[str]
    skip: int
    """How many rows lie above the first of the data."""
    width: int
    """The commonest number of cells in a row."""
    has_header: bool
    is_expected: bool
    """Whether the header holds one of the columns that were expected."""
    agreeing: int
    """How many of the first rows have `width` cells."""


def is_figure(cell: str) -> bool:
    """Return whether a cell looks roughly like a number, a date or a time: enough to tell data from a name."""
    return _FIGURE.fullmatch(cell) is not None


def tabbed(line: str) -> str:
    """Rewrite a line whose cells are set apart by spaces with one tab between them."""
    return "\t".join(_SPACED_CELL.findall(line)) + "\n"


def of_rows(head: Sequence[list[str]], header_row: int | None, expected: Sequence[str]) -> Layout | None:
    """Find the header and the width of a table from its first rows, or return None if they are empty.

    `expected` names columns that the header should hold, which tells it from a title above it.
    """
    rows = [(line, cells) for line, cells in enumerate(head, 1) if any(cells) and line >= (header_row or 0)]
    if not rows:
        return None
    width, agreeing = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    filled = sorted(sum(map(bool, cells)) for _, cells in rows)[len(rows) // 2]
    full = [row for row in rows if sum(map(bool, row[1])) >= max(min(2, filled), filled - 1)]
    # A small number may be a column's place, and would be found in the data too.
    wanted = {
        loose_name(name)
        for name in expected
        if not (name.removeprefix("-").isdecimal() and int(name) < width)
    }
    named = next((row for row in full if header_row != 0 and wanted & set(map(loose_name, row[1]))), None)
    line, header = rows[0] if header_row else named or full[0]
    below = [cells for at, cells in rows if at > line and cells != header]
    numbered = [cell for cell in header if cell][:3] == ["0", "1", "2"]
    if header_row != 0 and (header_row or named or numbered or not _is_data(header, below)):
        return Layout(header, line, width, True, bool(named), agreeing)
    # With no header to stand out, a first row with gaps is data too.
    line = next((at for at, cells in rows if len(cells) == width and (any(cells[1:]) or width < 3)), line)
    return Layout([str(place) for place in range(width)], line - 1, width, False, False, agreeing)


def _is_data(first: list[str], below: list[list[str]]) -> bool:
    """Return whether the first row is data and not a header.

    It is if it has figures wherever the rows below do or, in a table of words, a word that comes again.
    """
    columns = [[row[place] for row in below if place < len(row)] for place in range(len(first))]
    over_figures = [
        cell
        for cell, column in zip(first, columns, strict=True)
        if sum(map(is_figure, column)) > len(column) / 2 and cell.lower() not in MISSING_NUMBER
    ]
    if over_figures:
        return all(map(is_figure, over_figures))
    return any(cell and cell in column for cell, column in zip(first, columns, strict=True))


def of_lines(
    head: list[str], delimiter: str | None, header_row: int | None, expected: Sequence[str], likely: str = ""
) -> tuple[str, Layout] | None:
    """Return the delimiter that makes the most regular table of these lines, and that table's layout.

    `likely` wins a tie.
    """
    delimiter = _NAMED_DELIMITERS.get(delimiter or "", delimiter)
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise BadInput(f"data.delimiter must be one plain character, tab or space, not {delimiter}.")
    if head and (declared := re.fullmatch(r'"?sep=([ -~\t])"?\s*', head[0])):
        delimiter = delimiter or declared[1]
        head = ["\n", *head[1:]]
    candidates = []
    for each in delimiter or likely + _DELIMITERS:
        lines, between = (map(tabbed, head), "\t") if each == SPACES else (iter(head), each)
        try:
            rows = [
                [*map(clean, cells)] for cells in csv.reader(lines, delimiter=between, skipinitialspace=True)
            ]
        except csv.Error:
            continue
        found = of_rows(rows, header_row, expected)
        if found is None:
            continue
        names = len(found.header)
        # Spaces are in every sentence, so they must give a regular table or the expected header.
        regular = names == found.width > 1 and found.agreeing >= 0.7 * sum(map(any, rows))
        if each != SPACES or delimiter or regular or (found.is_expected and names > 1):
            score = (
                found.is_expected,
                found.width > 1 and names > 1,
                abs(names - found.width) <= 1,
                each != SPACES or likely == SPACES,
                found.agreeing,
                each == (likely or ",") and found.width == 1,
            )
            candidates.append((score, each, found))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None
