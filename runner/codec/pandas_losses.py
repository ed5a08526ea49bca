"""Undoes what `pandas.read_csv` does to labels, so that a DataFrame gives the answers that its file would.

pandas reads `NA` and `None` as missing, and `007` as the number 7. Training read them as labels. Where only one of the
labels that training saw can be meant, that one is put back. Where several can, the input is refused.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict

import pandas as pd

from .description import FeatureStep
from .features import Recipe
from .messages import BadInput
from .reading import column_named

NAN_TO_PANDAS = frozenset(
    ["", "NA", "none", "#na", "#n/a n/a", "-nan", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"]
)
"""The labels, as `text_cells.labels` folds them, that pandas reads as NaN. The empty one is a missing cell."""


def restore_labels(frame: pd.DataFrame, recipe: Recipe) -> pd.DataFrame:
    """Return the frame with the labels that pandas has turned into NaN or numbers put back, or raise BadInput."""
    restored = {}
    for step in recipe:
        name = column_named(step["name"], frame.columns) if step["kind"] == "label" else None
        if name is None or not isinstance(column := frame[name], pd.Series):
            continue
        if column.dtype.kind in "iuf":
            column = restored[name] = _restore_numbers(column, step["categories"])
        if column.isna().any():
            restored[name] = _restore_missing(column, step)
    return frame.assign(**restored) if restored else frame


def _restore_missing(column: pd.Series, step: FeatureStep) -> pd.Series:
    """Fill a column's NaN with the one label that they can have been."""
    spellings = sorted(NAN_TO_PANDAS.intersection([*step["categories"], *step.get("rare_gaps", ())]))
    if len(spellings) > 1:
        listed = " or ".join(repr(one) if one else "an empty cell" for one in spellings)
        raise BadInput(
            f"The column {column.name} has NaN, which could be {listed}: training told those apart, and pandas does "
            "not. Read the file with pd.read_csv(..., keep_default_na=False), and send a server the result as JSON."
        )
    return column.astype(object).where(column.notna(), spellings[0]) if spellings else column


def _restore_numbers(column: pd.Series, categories: list[str]) -> pd.Series:
    """Replace each number by the one label that pandas reads as that number, such as `007` or `1.10`."""
    spellings = defaultdict(list)
    for label in categories:
        with contextlib.suppress(ValueError):
            spellings[float(label)].append(label)
    for number in column.dropna().unique():
        if len(spellings.get(number, ())) > 1:
            raise BadInput(
                f"The column {column.name} has the number {number}, which could be {' or '.join(spellings[number])}. "
                "Read the file with pd.read_csv(..., dtype=str, keep_default_na=False)."
            )
    return column.astype(object).map(lambda number: spellings[number][0] if number in spellings else number)
