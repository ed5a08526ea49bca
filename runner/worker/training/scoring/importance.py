"""Which columns of a table matter: how much worse the model does when one of them is shuffled."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from macml.runner.codec.outputs import as_array
from macml.runner.data.sampling import evenly_spaced
from macml.runner.records.protocol import Activity
from macml.runner.records.review import Importance
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.training.assembly.assembling import Assembly

REPEATS = 3
_MOST_ROWS = 2000
_FEWEST_ROWS = 100
_MOST_COLUMNS = 300
_MOST_MULTIPLICATIONS = 5e10
_BATCH_SIZE = 1024


def column_importance(guard: Guard, parts: Assembly, split: str) -> Importance | None:
    """Measure how much each column of a table matters, as the loss of accuracy or the rise in error when it
    is shuffled.

    Return None for other data, or if that would take too long.
    """
    from_table = parts.description["kind"] == "table"
    if not from_table or (baselines := parts.baselines) is None:
        return None
    from sklearn.dummy import DummyRegressor
    from sklearn.inspection import permutation_importance

    names = [step["name"] for step in parts.description["encoding"]["features"]]
    affordable = int(_MOST_MULTIPLICATIONS / (REPEATS * len(names) * max(1, parts.model.count_params())))
    if len(names) > _MOST_COLUMNS or affordable < _FEWEST_ROWS:
        return None
    rows = getattr(baselines.parts, split)
    rows = rows[evenly_spaced(len(rows), min(_MOST_ROWS, affordable))]

    def goodness(_: Any, sources: np.ndarray, truth: np.ndarray) -> float:
        """Score the model, higher being better, on examples whose columns come from the rows in `sources`."""
        guard.link.pulse.beat(Activity.USER_CODE)
        batches = (
            baselines.x.mixed(sources[at : at + _BATCH_SIZE]) for at in range(0, len(sources), _BATCH_SIZE)
        )
        with tf.device("/CPU:0"):
            values = np.concatenate(
                [as_array(parts.model(x, training=False), parts.description) for x in batches]
            )
        return baselines.score(truth, values) * (1 if baselines.metric == "accuracy" else -1)

    # Row numbers are shuffled in place of cells, so that the inputs made from one column move together.
    sources = np.repeat(rows[:, None], len(names), axis=1)
    truth = baselines.target.values[rows]
    found = permutation_importance(
        DummyRegressor(), sources, truth, scoring=goodness, n_repeats=REPEATS, random_state=0
    )
    columns = zip(names, found.importances_mean.tolist(), found.importances_std.tolist(), strict=True)
    return {
        "metric": baselines.metric,
        "rows": len(rows),
        "columns": sorted(columns, key=lambda each: -each[1]),
    }
