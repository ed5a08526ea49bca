"""Marks for a missing value: those that `data.missing` lists, and what looks like one."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .messages import BadInput
from .reading import Dialect, setting
from .text_cells import TEXT, flags, matches, text_of

MOST_MARKS = 3
_NINES = re.compile(r"-9{3,}(\.9+|\.25)?|-3276[78]")
_USUAL = re.compile(r"-9+(\.9+)?|-[1-9]00+|-7{2,}|-8{2,}")
_SAYS_MISSING = (
    r"[^\pL\pN\p{Sc}%<>+]+|#[\pL/0]+[!?]?|[(<\[]?(?:x+|mm?|n[./ ]?[acdkmr]\.?|n\.?v\.?|k\.? ?a\.?|s/?[di]|tb[acd]"
    r"|miss(?:ing)?(?: data| value)?|unk(?:n|nown)?|undefined|unspecified|unavailable|undisclosed|blank|empty|void"
    r"|no ?(?:data|value|answer|response|reading|record|info\w*)|not[ _]?(?:\w+ed|available|applicable|known|given)"
    r"|err(?:or)?|invalid|bad|fail(?:ed)?|pending|refused|withheld|suppressed|don.?t know"
    r"|unbekannt|fehlt|inconnu|manquant|desconocido|sin datos?|onbekend)[)>\]]?"
)


class Marked(BadInput):
    """A column of numbers has cells that may stand for a missing value. `place` names the first."""

    def __init__(self, message: str, place: str = "", marks: Sequence[str] = ()) -> None:
        """Keep the message, the place of the first odd cell, and the cells that may be marks."""
        super().__init__(message)
        self.place = place
        self.marks = list(marks)


def look_like_marks(cells: pa.Array) -> np.ndarray:
    """Return which cells say that a value is missing, as `***`, `#REF!` or `no data` do.

    Any other word may be a value, such as `free`, `trace` or `<5`.
    """
    return matches(cells, _SAYS_MISSING)


def advice(dialect: Dialect, marks: Sequence[str]) -> str:
    """Return the `data.missing=[...]` setting that adds `marks` to those that are listed already."""
    return setting("missing", dict.fromkeys([*(dialect.missing or ()), *marks]))


def blanked(column: pd.Series, marks: Sequence[str] | None) -> pd.Series:
    """Return a column of text with each cell that is one of `marks` made missing."""
    if not marks or (column.dtype.kind in "iuf"):
        return column
    text = text_of(column)
    is_mark = pc.is_in(text, pa.array(marks, pa.string()))
    if column.dtype != TEXT:
        return column.astype(object).where(~flags(is_mark), None)
    return pd.Series(pd.array(pc.if_else(is_mark, "", text), TEXT), column.index, name=column.name)


def blanked_numbers(values: np.ndarray, marks: Sequence[str] | None) -> np.ndarray:
    """Replace each number that equals one of `marks` with NaN.

    It goes by value, since -200 is also written -200.0 and -200,0.
    """
    for mark in marks or ():
        with contextlib.suppress(ValueError):
            values = np.where(values == float(mark.replace(",", ".")), np.nan, values)
    return values


def among_numbers(values: np.ndarray) -> list[str]:
    """Return the negative values, such as -999, that plainly mark a missing value.

    A positive one, such as 99999, may well be a cap.
    """
    lowest = f"{np.fmin.reduce(values, initial=0):.10g}"
    if not (_NINES.fullmatch(lowest) or _USUAL.fullmatch(lowest)):
        return []
    negatives, counts = np.unique(values[values < 0], return_counts=True)
    names = [f"{value:.10g}" for value in negatives[: MOST_MARKS + 1]]
    rest = values[values > negatives[0]]
    if (
        _NINES.fullmatch(names[0])
        and len(rest)
        and negatives[0] < 10 * min(0, rest.min())
        and len(negatives) > MOST_MARKS
    ):
        return names[:1]  # Far below all else, as among temperatures.
    if len(negatives) > MOST_MARKS or len(np.unique(values[values >= 0][:10_000])) < 2:
        return []
    frequent = max(3, 0.005 * len(values))
    are_marks = (
        _NINES.fullmatch(name) or (_USUAL.fullmatch(name) and count >= frequent)
        for name, count in zip(names, counts, strict=True)
    )
    return names if all(are_marks) else []
