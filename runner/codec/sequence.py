"""The order of a series' rows, and the windows over them. Training and prediction both cut them here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .features import Encoded
from .messages import BadInput

if TYPE_CHECKING:
    import tensorflow as tf


class Windows:
    """A column of windows that are cut as a batch needs them, so that no row is stored twice."""

    def __init__(self, values: Encoded, starts: np.ndarray, length: int) -> None:
        """Describe the windows of `length` rows of `values` that begin at `starts`, without cutting them."""
        self._values = values
        self._starts = starts
        self._offsets = np.arange(length)
        self.shape = (len(starts), length, values.shape[1])
        self.dtype = values.dtype

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return these windows as one array of shape (windows, length, features)."""
        return self._values[self._starts[rows][:, None] + self._offsets]

    def in_graph(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Return a TensorFlow function that gathers the windows for a tensor of their numbers."""
        import tensorflow as tf

        gather = self._values.in_graph()
        starts = tf.constant(self._starts)
        return lambda rows: gather(tf.gather(starts, rows)[:, None] + self._offsets)


def in_order(groups: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """Return the row numbers sorted by group and then by time, without the rows that have no time."""
    rows = np.arange(len(groups))
    if times is None:
        return np.lexsort((rows, groups))
    rows = rows[~np.isnan(times)]
    as_written = rows[np.lexsort((rows, groups[rows]))]
    steps = np.diff(times[as_written])[np.diff(groups[as_written]) == 0]
    # In a file that comes newest first, so do the rows of one day.
    newest_first = (steps < 0).sum() > (steps > 0).sum()
    return rows[np.lexsort((-rows if newest_first else rows, times[rows], groups[rows]))]


def positions(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted rows, return each one's place in its group, and the size of that group."""
    sizes = np.bincount(groups)
    return np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups], sizes[groups]


def repeats(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For sorted rows, return the places of those whose group and time the next row shares."""
    return np.flatnonzero((np.diff(times) == 0) & (np.diff(groups) == 0))


def refuse_repeats(
    groups: np.ndarray, times: np.ndarray, lines: pd.Index, where: str, name: str, fix: str
) -> None:
    """Raise a BadInput that names two rows of one group with the same time, if there are any."""
    repeated = repeats(groups, times)
    if len(repeated):
        first, second = sorted(lines[repeated[0] :][:2])
        raise BadInput(f"{where}, rows {first} and {second}, have the same {name}. {fix}")
