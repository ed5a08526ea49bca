"""Columns to a matrix. The recipe is fitted on the training rows alone, and is plain JSON."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from macml.configs.data_types import Table
from macml.runner.data.tabular.cells import Cells, as_spoken
from macml.runner.data.tabular.table_file import find_column
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

DAY = 86_400
CYCLES = (DAY, 7 * DAY, 365.2425 * DAY)
ID_NAME = re.compile(r"(?i:(.*[_ ])?id|index|row|unnamed: \d+)|.*[a-z]I[dD]")


def fit(
    frame: pd.DataFrame, cells: Cells, config: Table, rows: np.ndarray, reserved: list[str]
) -> list[dict[str, Any]]:
    """One step for each column that is an input. `reserved` columns are not, unless `data.features` says so."""

    def named(key: str) -> list[str]:
        return [
            find_column(name, frame.columns, f"data.{key}", cells.where)
            for name in getattr(config, key) or []
        ]

    chosen, categorical, dropped = named("features"), named("categorical"), named("drop")
    recipe = []
    for name in chosen or [name for name in frame.columns if name not in reserved]:
        if name in dropped:
            continue
        kind = "label" if name in categorical else cells.kind(frame[name])
        values = _read(frame[name], kind, cells)
        if name not in chosen + categorical and (reason := _useless(name, kind, values)):
            tell(f"Leaving out the column {name}, which {reason}. List it in data.features to keep it.")
        else:
            recipe.append({"name": name, **_fit_column(name, kind, values[rows], config.max_categories)})
    if not recipe:
        raise BadInput(
            f"{cells.where} has no column left to learn from. For a column of free text, use data=text."
        )
    return recipe


def _read(column: pd.Series, kind: str, cells: Cells) -> np.ndarray:
    if kind == "label":
        codes, distinct = pd.factorize(cells.labels(column))
        return np.array([as_spoken(label) for label in distinct], dtype=object)[codes]
    return cells.dates(column) if kind == "date" else cells.numbers(column)


def _useless(name: str, kind: str, values: np.ndarray) -> str | None:
    """A row's name teaches nothing, and in a file sorted by class it gives the answer away."""
    if kind == "empty":
        return "is empty"
    distinct = len(pd.unique(values))
    if kind == "label" and len(values) > 10 and distinct > 0.9 * len(values):
        return "is different text in nearly every row"
    if kind == "number" and distinct == len(values) and ID_NAME.fullmatch(name):
        return "numbers the rows"
    return None


def _fit_column(name: str, kind: str, values: np.ndarray, max_categories: int) -> dict[str, Any]:
    if kind == "label":
        ranked = sorted(Counter(values).items(), key=lambda item: (-item[1], item[0]))
        if len(ranked) > max_categories:
            tell(
                f"{name} has {len(ranked):,} values. All but the commonest {max_categories} "
                "count as one (data.max_categories)."
            )
        return {"kind": kind, "categories": [label for label, _ in ranked[:max_categories]]}
    known = values[~np.isnan(values)]
    return {
        "kind": "date" if kind == "date" else "number",
        "mean": float(known.mean()) if len(known) else 0.0,
        "scale": float(known.std()) if len(known) and np.ptp(known) else None,
        "flag_missing": len(known) < len(values),
    }


def encode(frame: pd.DataFrame, cells: Cells, recipe: list[dict[str, Any]]) -> np.ndarray:
    """Numbers standardised, with the mean for a gap; labels one-hot, with all zeros for an unknown one."""
    parts = []
    for step in recipe:
        name = find_column(step["name"], frame.columns, "One of the model's inputs", cells.where)
        values = _read(frame[name], step["kind"], cells)
        if step["kind"] == "label":
            codes = pd.Index(step["categories"], dtype=object).get_indexer(values)
            parts.append(codes[:, None] == np.arange(len(step["categories"])))
            continue
        # Nothing was learnt about a column that never varied.
        standardised = (values - step["mean"]) / step["scale"] if step["scale"] else np.zeros(len(values))
        columns = [standardised]
        if step["kind"] == "date":
            columns += [
                wave(2 * np.pi * (values % cycle) / cycle) for cycle in CYCLES for wave in (np.sin, np.cos)
            ]
        if step["flag_missing"]:
            columns.append(np.isnan(values))
        parts.append(np.nan_to_num(np.stack(columns, axis=1)).astype(np.float32))
    return np.concatenate(parts, axis=1, dtype=np.float32)
