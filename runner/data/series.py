"""Sliding windows over the rows of a table. No window spans two groups."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from macml.configs.data_types import Series
from macml.runner.data.batching.array_batches import cut
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.data.splits import Population, Split, split
from macml.runner.data.tabular import features, labelled_table
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

if TYPE_CHECKING:
    import tensorflow as tf


class Windows:
    """A column of windows that are cut as a batch needs them, so that no row is stored twice."""

    def __init__(self, values: np.ndarray, starts: np.ndarray, length: int) -> None:
        self._values, self._starts, self._offsets = values, starts, np.arange(length)
        self.shape, self.dtype = (len(starts), length, values.shape[1]), values.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._values[self._starts[rows][:, None] + self._offsets]

    def in_graph(self) -> Callable[[tf.Tensor], tf.Tensor]:
        import tensorflow as tf

        values, starts = tf.constant(self._values), tf.constant(self._starts)
        return lambda rows: tf.gather(values, tf.gather(starts, rows)[:, None] + self._offsets)


def load(config: Series, request: Request) -> Data:
    if config.drop_unlabelled:
        raise BadInput(
            "data.drop_unlabelled would leave unseen gaps in a series. Fill in the targets instead."
        )
    if config.split_by == "group" and not config.group:
        raise BadInput("data.split_by=group needs data.group=COLUMN.")
    table = labelled_table.read(config)
    count = len(table.frame)
    groups = np.zeros(count, np.int64) if table.groups is None else table.groups
    order = np.lexsort((np.arange(count) if table.times is None else table.times, groups))
    frame, groups, y = table.frame.iloc[order], groups[order], table.target.values[order]
    sizes = np.bincount(groups)
    position = np.arange(count) - (np.cumsum(sizes) - sizes)[groups]
    # With no times, the same share is held out at the end of each group.
    times = position / sizes[groups] if table.times is None else table.times[order]
    if (repeated := (np.diff(times) == 0) & (np.diff(groups) == 0)).any():
        first, second = frame.index[repeated.argmax() :][:2]
        raise BadInput(
            f"{config.path}, rows {first} and {second}, have the same {config.time}. If the file holds several "
            "series, name the column that tells them apart with data.group."
        )

    span = config.window + config.horizon
    starts = np.flatnonzero((position + span <= sizes[groups]) & (position % config.stride == 0))
    if not len(starts):
        raise BadInput(
            f"data.window and data.horizon need {span} rows, but the longest series has {sizes.max()}."
        )
    if short := int((sizes < span).sum()):
        tell(f"Leaving out the groups with fewer than the {span} rows that a window needs: {short:,}.")
    ends, answers = starts + config.window - 1, starts + span - 1
    if config.split_by == "group":
        parts = split(Population(len(starts), groups=groups[starts]), config)
    else:
        parts = _purged(
            split(Population(len(starts), times=times[answers]), config), times[ends], times[answers]
        )

    edges = np.bincount(starts[parts.train], minlength=count + 1) - np.bincount(
        ends[parts.train] + 1, minlength=count + 1
    )
    seen = np.flatnonzero(np.cumsum(edges)[:count])
    # A forecast may see the target's past. With no horizon, that would be the answer itself.
    if not config.horizon and set(config.features or ()) & set(table.target_names):
        raise BadInput(
            "With data.horizon=0 the target cannot be in data.features: the window would hold the answer."
        )
    reserved = [name for name in table.reserved if not (config.horizon and name in table.target_names)]
    recipe = features.fit(frame, table.cells, config, seen, reserved)
    values = features.encode(frame, table.cells, recipe)
    return Data(
        Path(config.path).name,
        *cut((Windows(values, starts, config.window), y[answers]), parts, request),
        fingerprint=fingerprint(values, starts, y),
        description=table.description(
            "series", features=recipe, window=config.window, horizon=config.horizon
        ),
        num_outputs=table.target.size,
        train_targets=y[answers][parts.train],
    )


def _purged(parts: Split, made: np.ndarray, answered: np.ndarray) -> Split:
    """Drop held-out forecasts that would be made before the last answer of an earlier part was known."""
    known, kept = answered[parts.train].max(), []
    for rows in (parts.validation, parts.test):
        kept.append(rows[made[rows] >= known])
        if len(rows) and not len(kept[-1]):
            raise BadInput(
                "A held-out part is shorter than data.horizon. Raise data.validation or data.test."
            )
        known = answered[rows].max(initial=known)
    return Split(parts.train, *kept)
