"""Columns to a matrix. The recipe is fitted on the training rows alone, and is plain JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from macml.configs.data_types import Table
from macml.runner.data.tabular.dates import DAY
from macml.runner.data.tabular.labelled_table import LabelledTable
from macml.runner.data.tabular.text_cells import labels, text_of
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

if TYPE_CHECKING:
    import tensorflow as tf

Recipe = list[dict[str, Any]]
CYCLES = {"number": (), "clock": (DAY,), "date": (DAY, 7 * DAY, 365.2425 * DAY)}
ID_NAME = re.compile(r"(?i:(.*[_ ])?id|index|row|unnamed: \d+)|.*[a-z]I[dD]")
_COUNTER_NAME = re.compile(
    r"#|n°|idx|((row|line|record|case|obs|serial|s|sl|sr)[._ ]*)?(no|nr|num|number|#|id|index|names?)\.?",
    re.I,
)
DENSE_BYTES = 16 << 20


def fit(table: LabelledTable, config: Table, rows: np.ndarray, reserved: list[str]) -> Recipe:
    """One step for each column that is an input. `reserved` columns are not, unless `data.features` says so."""
    chosen, recipe = table.listed["features"], []
    insisted = chosen + table.listed["categorical"] + table.listed["numeric"]
    for name in chosen or [name for name in table.frame.columns if name not in reserved]:
        if name in table.listed["drop"]:
            continue
        kind, column = table.reading.columns[name].kind, table.frame[name]
        if name not in insisted and (reason := _useless(name, kind, column, config.format)):
            tell(f"Leaving out the column {name}, which {reason}. List it in data.features to keep it.")
        elif kind == "label":
            recipe.append({"name": name, **_fit_labels(column, rows, config.max_categories)})
        else:
            recipe.append({"name": name, **_fit_numbers(kind, column.to_numpy()[rows])})
    if not recipe:
        raise BadInput(
            f"{config.path} has no column left to learn from. For a column of free text, use data=text."
        )
    return recipe


def _useless(name: str, kind: str, column: pd.Series, format: int) -> str | None:
    """A row's name teaches nothing, and in a file sorted by class it gives the answer away."""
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


def _fit_labels(column: pd.Series, rows: np.ndarray, max_categories: int) -> dict[str, Any]:
    places, names = labels(column, fold=True)
    counts = np.bincount(places[rows], minlength=len(names)).tolist()
    ranked = sorted((-count, name) for count, name in zip(counts, names, strict=True) if count)
    if len(ranked) > max_categories:
        tell(
            f"{column.name} has {len(ranked):,} values. All but the commonest {max_categories} "
            "count as one (data.max_categories)."
        )
    return {"kind": "label", "categories": [name for _, name in ranked[:max_categories]]}


def _fit_numbers(kind: str, values: np.ndarray) -> dict[str, Any]:
    known = values[~np.isnan(values)]
    return {
        "kind": "number" if kind == "empty" else kind,
        "mean": float(known.mean()) if len(known) else 0.0,
        "scale": float(known.std()) if len(known) and np.ptp(known) else None,
        "flag_missing": len(known) < len(values),
    }


def width(step: dict[str, Any]) -> int:
    """How many of the model's inputs a step makes. The first of a number's is its value."""
    if step["kind"] == "label":
        return len(step["categories"])
    return 1 + 2 * len(CYCLES[step["kind"]]) + step["flag_missing"]


class Encoded:
    """The model's inputs for each row. A label is kept as one number, and made one-hot a batch at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, parts: list[np.ndarray], widths: list[int]) -> None:
        self.parts, self._widths = parts, widths
        """For each step a matrix or, for labels, each row's place among the categories, with -1 for none."""
        self.shape = (len(parts[0]), sum(widths))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        blocks = [
            part[rows][..., None] == np.arange(size) if part.ndim == 1 else part[rows]
            for part, size in zip(self.parts, self._widths, strict=True)
        ]
        return np.concatenate(blocks, axis=-1, dtype=np.float32)

    def fingerprint_arrays(self) -> list[np.ndarray]:
        """Enough to tell it from other data. A date's sines and cosines follow from its value."""
        return [part if part.ndim == 1 else part[:, 0] if part.shape[1] > 2 else part for part in self.parts]

    def in_graph(self) -> Callable[[tf.Tensor], tf.Tensor]:
        import tensorflow as tf

        # One gather makes for quicker steps, where the whole matrix costs little more than its parts.
        if 4 * self.shape[0] * self.shape[1] <= max(DENSE_BYTES, 2 * sum(part.nbytes for part in self.parts)):
            whole = tf.constant(self[:])
            return lambda rows: tf.gather(whole, rows)
        parts = [tf.constant(part) for part in self.parts]

        def gather(rows: tf.Tensor) -> tf.Tensor:
            blocks = [
                tf.one_hot(tf.gather(part, rows), size) if part.shape.rank == 1 else tf.gather(part, rows)
                for part, size in zip(parts, self._widths, strict=True)
            ]
            return tf.concat(blocks, axis=-1)

        return gather


def encode(columns: Mapping[str, pd.Series], recipe: Recipe, groups: np.ndarray | None = None) -> Encoded:
    """Numbers standardised, and labels one-hot, with all zeros for an unknown one.

    A gap takes the mean or, given the `groups` of a series in order, the last value before it.
    """
    parts = []
    for step in recipe:
        if step["kind"] == "label":
            places, names = labels(columns[step["name"]], fold=True)
            parts.append(
                pd.Index(step["categories"], dtype=object).get_indexer(names).astype(np.int32)[places]
            )
            continue
        values = columns[step["name"]].to_numpy()
        gaps = np.isnan(values)
        if groups is not None and gaps.any():
            values = pd.Series(values).groupby(groups).ffill().to_numpy()
        cycles = CYCLES[step["kind"]]
        moments = None
        if cycles:  # Each different moment is encoded once.
            moments, values = pd.factorize(values, use_na_sentinel=False)
        part = np.zeros((len(values), width(step)), np.float32)
        if step["scale"]:  # Nothing was learnt about a column that never varied.
            part[:, 0] = (values - step["mean"]) / step["scale"]
        for number, cycle in enumerate(cycles):
            angle = 2 * np.pi * (values % cycle) / cycle
            part[:, 2 * number + 1], part[:, 2 * number + 2] = np.sin(angle), np.cos(angle)
        part = part if moments is None else part.take(moments, axis=0)
        if step["flag_missing"]:
            part[:, -1] = gaps
        parts.append(np.nan_to_num(part, copy=False) if gaps.any() else part)
    return Encoded(parts, [width(step) for step in recipe])
