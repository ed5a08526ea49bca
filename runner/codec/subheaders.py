"""Rows between a table's header and its data: a row of units, or a second header."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from . import missing, units
from .messages import BadInput
from .reading import column_named
from .text_cells import is_present, matches, text_of

Subheader = dict[str, str]
"""The words that such a row has above the columns of numbers, by the column's name."""

_MOST_ROWS = 3
_ROWS_TO_COMPARE = 200
_VALUE = rf"[<>≤≥~=]* ?[-+(\x{{2212}}]?(?:{units.CURRENCY} *)?[-(]?[.,]?\d[\d ]*\S*(?: \S+)?|{units.ZERO}"
_UNIT_WITH_DIGITS = r"1|1/\pL.*|10\^.*|1,?000s?(?: .*)?"


def find(frame: pd.DataFrame) -> list[Subheader]:
    """Return the first rows of a table that only say more about its columns.

    Such a row has words, and no value, above the columns of numbers. None of its cells comes again below.
    """
    top = frame.head(_MOST_ROWS + _ROWS_TO_COMPARE)
    found: list[Subheader] = []
    while len(found) < min(_MOST_ROWS, len(top) - 1) and (
        words := _words_of_first_row(top.iloc[len(found) :])
    ):
        found.append(words)
    return found


def _words_of_first_row(frame: pd.DataFrame) -> Subheader | None:
    """Return the first row's words above the columns of numbers, or None if the row may be data."""
    row = text_of(frame.iloc[0])
    is_value = matches(row, _VALUE) & ~matches(row, _UNIT_WITH_DIGITS)
    if is_value.mean() > 0.5:
        return None
    is_word = is_present(row) & ~matches(row, "1") & (~missing.look_like_marks(row) | matches(row, "m"))
    words = {}
    has_other_text = False
    for place, (name, column) in enumerate(frame.iloc[1:].items()):
        below = text_of(column)
        below = below.filter(is_present(below))
        is_numeric = matches(below, _VALUE).sum() >= max(1, len(below) - _MOST_ROWS) / 2
        if is_numeric and is_value[place]:
            return None
        if is_word[place] and row[place].as_py() in below.to_pylist():
            return None
        if is_word[place] and is_numeric:
            words[name] = row[place].as_py()
        elif is_word[place]:
            has_other_text = True
    # One word may be a slip in a row of data, unless the row has nothing else.
    is_plain = len(words) > 1 or (
        not has_other_text and len(frame.columns) > 1 and not matches(row, "1").any()
    )
    return words if words and is_plain else None


def count_known(frame: pd.DataFrame, known: Sequence[Subheader]) -> int:
    """Return how many of the frame's first rows are the ones that training left out."""
    for place, words in enumerate(known[: len(frame)]):
        row = dict(zip(frame.columns, text_of(frame.iloc[place]).to_pylist(), strict=True))
        same = [row[own] == word for name, word in words.items() if (own := column_named(name, row))]
        if not (same and all(same)):
            return place
    return min(len(known), len(frame))


def require_same(found: Sequence[Subheader], known: Sequence[Subheader], where: object) -> None:
    """Raise BadInput if a new file's row of units differs from the training file's."""
    for now, then in zip(found, known, strict=False):
        for name, word in now.items():
            if (own := column_named(name, then)) and units.folded(word) != units.folded(then[own]):
                raise BadInput(
                    f"{where} has {word!r} below the name {name}, where the training file had {then[own]!r}. "
                    "Convert the column to that unit or, if they mean the same, remove the row."
                )
