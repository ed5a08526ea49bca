"""Rows of a table that are not data: comments, a repeated header, and totals and notes at its foot."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from macml.runner.codec.text_cells import flags, text_of
from macml.runner.data.tabular.layout import is_figure

TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?|average:?", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d].* ")


def find(
    frame: pd.DataFrame,
    short: np.ndarray,
    predicting: bool,
    format: int,
    tell: Callable[[int, str], None],
    has_foot: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over a table's rows: the empty ones, and the remarks, such as comments, totals and
    repeated headers.

    `short` marks the rows that have too few cells.
    """
    texts = [text_of(column) for _, column in frame.items()]
    first = texts[0]
    bare = np.ones(len(frame), bool)
    for text in texts[1:]:
        if bare.any():
            bare &= flags(pc.equal(text, ""))
    empty = bare & flags(pc.equal(first, ""))
    alone = bare & ~empty
    sparse = short | (alone & (len(texts) > 2))
    remarks = sparse & flags(pc.starts_with(first, "#"))

    foot = len(frame)
    while (
        has_foot
        and foot
        and (empty[foot - 1] or sparse[foot - 1] or TOTAL.fullmatch(first[foot - 1].as_py()))
    ):
        foot -= 1
    above = [cell for cell in first[:foot][-200:].to_pylist() if cell]
    under_figures = sum(map(is_figure, above)) > len(above) / 2
    for row in range(foot, len(frame)):
        cell = first[row].as_py()
        if TOTAL.fullmatch(cell):
            # Average is also a grade, and Total a company.
            is_label = pc.index(first[:foot], cell).as_py() >= 0
            gaps = sum(pc.index(text, "").as_py() >= foot > 0 and not text[row].as_py() for text in texts)
            plain = under_figures or gaps > predicting or _adds_up(frame.iloc[:foot], frame.iloc[row])
            remarks[row] = format == 1 or (plain and not is_label)
        elif alone[row] and _WORDS.search(cell):
            remarks[row] |= not predicting or under_figures or short[row]
    for row in np.flatnonzero(remarks)[:10].tolist():
        tell(frame.index[row], first[row].as_py())

    repeated = np.flatnonzero(flags(pc.equal(first, frame.columns[0])))
    for name, text in zip(frame.columns[1:], texts[1:], strict=True):
        if len(repeated):
            repeated = repeated[flags(pc.equal(text.take(repeated), name))]
    if not all(name.isdecimal() for name in frame.columns):
        remarks[repeated] = True
    return empty, remarks


def _adds_up(above: pd.DataFrame, row: pd.Series) -> bool:
    """Return whether most of the row's numbers are the sums or the means of the columns above it."""

    def as_numbers(cells: pd.Series) -> np.ndarray:
        """Read cells as floats under either decimal mark, with NaN for anything else."""
        text = pc.replace_substring(text_of(cells), ",", ".").to_pylist()
        return pd.to_numeric(pd.Series(text, dtype=object), errors="coerce").to_numpy(np.float64)

    verdicts = []
    for place, own in enumerate(as_numbers(row)):
        values = as_numbers(above.iloc[:, place]) if np.isfinite(own) else np.empty(0)
        values = values[np.isfinite(values)]
        if len(values) > 2 and np.ptp(values):
            verdicts.append(np.isclose(own, [values.sum(), values.mean()], 1e-4, values.std() / 100).any())
    return bool(sum(verdicts) > len(verdicts) / 2)
