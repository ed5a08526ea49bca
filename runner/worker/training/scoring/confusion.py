"""A classifier's confusion matrix and trivial baseline, for the report."""

from __future__ import annotations

from collections import Counter
from typing import Any

import keras
import numpy as np

from macml.runner.codec.outputs import as_array
from macml.runner.data.batching.batches import Batches
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.training.loop.predict import Predictions

_MOST_CLASSES_IN_A_MATRIX = 20
_MOST_MISTAKES = 15


def confusion(
    guard: Guard, model: keras.Model, batches: Batches, split: str, description: dict[str, Any]
) -> dict[str, Any] | None:
    """None unless each example has exactly one class."""
    classes = description.get("classes")
    if description.get("task") != "classification" or not classes or batches.steps is None:
        return None
    predict = Predictions(EvalSteps(guard), model)
    pairs: Counter[tuple[int, int]] = Counter()
    for x, y, *_ in batches.dataset(0).as_numpy_iterator():
        probabilities = as_array(predict(x), description)
        truth = y.argmax(axis=1) if y.shape == probabilities.shape else y.ravel().astype(int)
        if probabilities.ndim != 2 or len(truth) != len(probabilities):
            return None
        pairs.update(zip(truth.tolist(), probabilities.argmax(axis=1).tolist(), strict=True))
    truths = np.bincount([truth for truth, _ in pairs], list(pairs.values()))
    wrong = [
        (classes[truth], classes[guess], n) for (truth, guess), n in pairs.most_common() if truth != guess
    ]
    indices = range(len(classes) if len(classes) <= _MOST_CLASSES_IN_A_MATRIX else 0)
    return {
        "split": split,
        "classes": classes[: len(indices)],
        "matrix": [[pairs[truth, guess] for guess in indices] for truth in indices],
        "mistakes": wrong[:_MOST_MISTAKES],
        "accuracy": 1 - sum(count for _, _, count in wrong) / truths.sum(),
        "commonest": classes[truths.argmax()],
        "baseline": truths.max() / truths.sum(),
    }
