"""Turns the columns of a table into a matrix of model inputs.

A recipe, which is fitted on the training rows and stored as plain JSON, has one step for each column: numbers
are standardised, dates also get sines and cosines, and labels become one-hot. Training and prediction both go
through `encode`, so the same row always gives the same inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .dates import DAY
from .description import FeatureStep
from .text_cells import labels

if TYPE_CHECKING:
    import tensorflow as tf

Recipe = list[FeatureStep]
CYCLES = {"number": (), "clock": (DAY,), "date": (DAY, 7 * DAY, 365.2425 * DAY)}
DENSE_BYTES = 16 << 20


def width(step: FeatureStep) -> int:
    """Return how many of the model's inputs one step of a recipe makes. The first of a number's is its value."""
    if step["kind"] == "label":
        return len(step["categories"])
    return 1 + 2 * len(CYCLES[step["kind"]]) + step["flag_missing"]


class Encoded:
    """The model's inputs for each row. A label is kept as one number, and made one-hot a batch at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, parts: list[np.ndarray], widths: list[int]) -> None:
        """Keep the encoded array of each step of the recipe, and how many inputs each makes."""
        self.parts = parts
        self._widths = widths
        """For each step a matrix or, for labels, each row's place among the categories, with -1 for none."""
        self.shape = (len(parts[0]), sum(widths))

    def __len__(self) -> int:
        """Return the number of rows."""
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Return the model's inputs for these rows as a dense matrix."""
        return self._gathered([rows] * len(self.parts))

    def mixed(self, rows: np.ndarray) -> np.ndarray:
        """Return examples whose columns come from different rows. `rows` has a column of row numbers for each step."""
        return self._gathered(list(rows.T))

    def _gathered(self, rows_of_each: list[Any]) -> np.ndarray:
        """Gather each step's own rows, make the labels one-hot, and join all into one float32 matrix."""
        blocks = [
            part[rows][..., None] == np.arange(size) if part.ndim == 1 else part[rows]
            for part, size, rows in zip(self.parts, self._widths, rows_of_each, strict=True)
        ]
        return np.concatenate(blocks, axis=-1, dtype=np.float32)

    def fingerprint_arrays(self) -> list[np.ndarray]:
        """Return arrays that are enough to tell this data from any other.

        A date's sines and cosines follow from its value.
        """
        return [part[:, 0] if part.ndim > 1 and part.shape[1] > 2 else part for part in self.parts]

    def in_graph(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Return a TensorFlow function that gathers the model's inputs for a tensor of row numbers."""
        import tensorflow as tf

        # One gather makes for quicker steps, where the whole matrix costs little more than its parts.
        if 4 * self.shape[0] * self.shape[1] <= max(DENSE_BYTES, 2 * sum(part.nbytes for part in self.parts)):
            whole = tf.constant(self[:])
            return lambda rows: tf.gather(whole, rows)
        parts = [tf.constant(part) for part in self.parts]

        def gather(rows: tf.Tensor) -> tf.Tensor:
            """Gather these rows of each step, make the labels one-hot, and concatenate them."""
            blocks = [
                tf.one_hot(tf.gather(part, rows), size) if part.shape.rank == 1 else tf.gather(part, rows)
                for part, size in zip(parts, self._widths, strict=True)
            ]
            return tf.concat(blocks, axis=-1)

        return gather


def encode(columns: Mapping[str, pd.Series], recipe: Recipe, groups: np.ndarray | None = None) -> Encoded:
    """Encode columns by a recipe: numbers standardised, and labels one-hot, with all zeros for an unknown one.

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
            part[:, 2 * number + 1] = np.sin(angle)
            part[:, 2 * number + 2] = np.cos(angle)
        part = part if moments is None else part.take(moments, axis=0)
        if step["flag_missing"]:
            part[:, -1] = gaps
        parts.append(np.nan_to_num(part, copy=False) if gaps.any() else part)
    return Encoded(parts, [width(step) for step in recipe])
