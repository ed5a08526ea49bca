"""A trained model's score beside those of the trivial and the linear answer, on the same rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from macml.callbacks.events import BaselinesScored, Notice
from macml.runner.codec.outputs import as_array
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.training.assembly.assembling import Assembly


def report_baselines(guard: Guard, parts: Assembly, metrics: Mapping[str, float], step: int) -> None:
    """Score the trivial and the linear baseline on the held-out rows, and report them beside the model's score.

    An error becomes a notice.
    """
    split, prefix = ("test", "test_") if parts.test else ("validation", "val_")
    baselines = parts.baselines
    batches = parts.test or parts.validation
    if baselines is None or batches is None:
        return
    guard.link.pulse.beat(Activity.USER_CODE)
    try:
        own = metrics.get(prefix + baselines.metric)
        if own is None:  # train.metrics names others.
            with tf.device("/CPU:0"):
                outputs = [as_array(parts.model(batch[0]), parts.description) for batch in batches.dataset(0)]
            truth = baselines.target.values[getattr(baselines.parts, split)]
            answers = np.concatenate(outputs)
            own = baselines.score(truth, answers)
        scores = baselines.scores(split, baselines.linear or baselines.fit_linear())
        guard.report(BaselinesScored(step, prefix + baselines.metric, own, scores))
    except Exception as error:  # A comparison must not fail a finished training.
        guard.report(Notice(f"The run has no baselines: {str(error).strip()[:200]}"))
