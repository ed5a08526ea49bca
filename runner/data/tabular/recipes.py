"""Fits the recipe by which a table's columns become a model's inputs, on the training rows alone."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from macml.configs.data_types import Table
from macml.runner.codec.description import Encoding, FeatureStep, Kind
from macml.runner.codec.features import Recipe
from macml.runner.codec.pandas_losses import NAN_TO_PANDAS
from macml.runner.codec.reading import Reading, setting
from macml.runner.codec.text_cells import labels, matches, sample, text_of
from macml.runner.data.tabular.labelled_table import LabelledTable
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

ID_NAME = re.compile(r"(?i:(.*[_ ])?id|index|row|unnamed: \d+)|.*[a-z]I[dD]")
_COUNTER_NAME = re.compile(
    r"#|n°|idx|((row|line|record|case|obs|serial|s|sl|sr)[._ ]*)?(no|nr|num|number|#|id|index|names?)\.?",
    re.I,
)


def choose(
    table: LabelledTable, config: Table, rows: np.ndarray, reserved: list[str], trained: Encoding | None
) -> Recipe:
    """Return the recipe of an earlier run's encoding, once its columns are found here, or else fit one on these rows."""
    if trained is None:
        return _fit(table, config, rows, reserved)
    names = [step["name"] for step in trained["features"]]
    if missing := [
        name for name in names if name not in table.frame or (name in reserved and name in table.target_names)
    ]:
        others = [name for name in table.frame.columns if name not in (*names, *reserved)]
        hint = f" Its other columns are {', '.join(others)}." if others else ""
        raise BadInput(
            f"The run of model.path takes the columns {', '.join(missing)}, which are not among the inputs in "
            f"{config.path}.{hint}"
        )
    if new := [
        name for name in table.frame.columns if name not in (*Reading.of_run(trained).columns, *reserved)
    ]:
        tell(f"Leaving out the columns that the run of model.path does not take: {', '.join(new)}.")
    return trained["features"]


def _fit(table: LabelledTable, config: Table, rows: np.ndarray, reserved: list[str]) -> Recipe:
    """Fit one step of the recipe for each useful input column, and say which columns are left out.

    `reserved` columns are no inputs, unless `data.features` says so.
    """
    chosen = table.listed["features"]
    recipe: Recipe = []
    insisted = chosen + table.listed["categorical"] + table.listed["numeric"]
    names = chosen or [name for name in table.frame.columns if name not in reserved]
    kinds = {name: table.reading.columns[name].kind for name in names if name not in table.listed["drop"]}
    doubted = {name: kind for name, kind in kinds.items() if name not in insisted}
    reasons = {
        name: _why_useless(name, kind, table.frame[name], config.format) for name, kind in doubted.items()
    }
    numbers = [name for name, kind in doubted.items() if kind == "number" and name not in table.target_names]
    counters = [name for name in numbers if config.format > 2 and _counts_rows(table.frame[name])]
    # With nothing else to learn from, a counter is what the user means.
    if any(name not in counters and not reasons.get(name) for name in kinds):
        reasons |= dict.fromkeys(counters, "numbers the rows")
    for name, kind in kinds.items():
        column = table.frame[name]
        reason = reasons.get(name)
        if reason:
            advice = _free_text_advice(column) if kind == "label" else ""
            tell(
                f"Leaving out the column {name}, which {reason}.{advice or ' List it in data.features to keep it.'}"
            )
        elif kind == "label":
            recipe.append({"name": name, **_fit_labels(column, rows, config.max_categories)})
        else:
            recipe.append({"name": name, **_fit_numbers(kind, column.to_numpy()[rows])})
    if not recipe:
        raise BadInput(
            f"{config.path} has no column left to learn from. For a column of free text, use data=text."
        )
    return recipe


def _why_useless(name: str, kind: str, column: pd.Series, format: int) -> str | None:
    """Return why a column cannot be learnt from, such as being empty or an id, or None if it can.

    A row's name teaches nothing, and in a file sorted by class it gives the answer away.
    """
    if kind == "empty":
        return "is empty"
    if kind == "label" and len(column) > 10:
        text = text_of(column)
        repeats = (len(some) - len(pc.unique(some)) for some in (text[: len(text) // 8], text))
        if all(count < 0.1 * len(text) for count in repeats):
            return "is different text in nearly every row"
    counts = format > 1 and _COUNTER_NAME.fullmatch(name) and kind == "number" and not (column % 1).any()
    if kind == "number" and (counts or ID_NAME.fullmatch(name)) and column.is_unique:
        return "numbers the rows"
    return None


def _counts_rows(column: pd.Series) -> bool:
    """Return whether a column counts the rows from 0 or 1, whatever its name.

    Rows that were left out leave gaps in both.
    """
    if len(column) <= 20 or column.min() not in (0, 1) or column.max() < len(column) - 1:
        return False
    steps = np.diff(column.to_numpy())
    counts_by_one = (np.abs(steps) == 1).all() and column.is_unique
    return bool(counts_by_one or (steps == np.diff(column.index)).all())


def _free_text_advice(column: pd.Series) -> str:
    """Return advice to use `data=text` if a column holds sentences, which as labels would teach nothing, or else ""."""
    if matches(sample(text_of(column)), r"(?s:\S+(?:\s+\S+){3,})").mean() < 0.5:
        return ""
    return f" To learn from its words instead, set data=text {setting('text', column.name)}."


def _fit_labels(column: pd.Series, rows: np.ndarray, max_categories: int) -> FeatureStep:
    """Return the recipe's step for a column of labels: its commonest categories among these rows."""
    places, names = labels(column, fold=True)
    counts = np.bincount(places[rows], minlength=len(names)).tolist()
    ranked = sorted((-count, name) for count, name in zip(counts, names, strict=True) if count)
    if len(ranked) > max_categories:
        tell(
            f"{column.name} has {len(ranked):,} values. All but the commonest {max_categories} "
            f"count as one (data.max_categories).{_free_text_advice(column)}"
        )
    step: FeatureStep = {"kind": "label", "categories": [name for _, name in ranked[:max_categories]]}
    # In a DataFrame these look like any other NaN, though they are not among the categories.
    if rare_gaps := sorted(NAN_TO_PANDAS.intersection(names).difference(step["categories"])):
        step["rare_gaps"] = rare_gaps
    return step


def _fit_numbers(kind: Kind, values: np.ndarray) -> FeatureStep:
    """Return the recipe's step for a numeric column: its mean, its scale, and whether it has gaps."""
    known = values[~np.isnan(values)]
    return {
        "kind": "number" if kind == "empty" else kind,
        "mean": float(known.mean()) if len(known) else 0.0,
        "scale": float(known.std()) if len(known) and np.ptp(known) else None,
        "flag_missing": len(known) < len(values),
    }
