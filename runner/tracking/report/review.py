"""What the model gets right and wrong: figures for the answers in `validation.csv`.

scikit-learn is imported only where there is more to do than count, since that would make a short run a fifth longer.
"""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from macml.runner.records import file_names
from macml.runner.records.answers import Answers, read_answers
from macml.runner.records.review import Review, Timeline
from macml.runner.tracking.report import review_figures

_MOST_CLASSES = 20
_MOST_CONFUSIONS = 15
_MOST_TARGETS = 3


def review_of(folder: Path) -> dict[str, Any]:
    """Return the tables and figures about a run's held-out answers for the template `review`, or {} if it has none."""
    file = folder / file_names.REVIEW
    if not file.is_file() or (answers := read_answers(folder)) is None:
        return {}
    stored: Review = json.loads(file.read_text(encoding="utf-8"))
    importance = stored["importance"]
    if answers.are_labels:
        figures = _of_labels(answers)
    else:
        figures = _of_classes(answers) if answers.classifies else _of_values(answers, stored["timeline"])
    return {
        "split": stored["split"],
        "examples": len(answers.truth),
        "mistakes": stored["mistakes"],
        "importance": importance
        and {**importance, "figure": review_figures.importance(importance["columns"])},
        **figures,
    }


def _of_classes(answers: Answers) -> dict[str, Any]:
    """Return a classifier's review: precision and recall for each class, the confusion matrix and, for two
    classes, its curves.
    """
    truth = answers.truth
    predicted = answers.predicted
    names = answers.names
    numbers = np.arange(len(names))
    support, given, right = (
        np.bincount(one, minlength=len(names)) for one in (truth, predicted, truth[truth == predicted])
    )
    with np.errstate(invalid="ignore"):
        precision = right / given
        recall = right / support
        f1 = 2 * right / (given + support)
    is_whole = len(names) <= _MOST_CLASSES
    shown = numbers if is_whole else np.lexsort((-support, f1, support == 0))[:_MOST_CLASSES]
    wrong = truth != predicted
    pairs = Counter(zip(truth[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    has_curves = answers.probabilities is not None and len(names) == 2 and support.all()
    return {
        "class_count": len(names),
        "classes": [(names[each], precision[each], recall[each], int(support[each])) for each in shown],
        "confusion": {
            "classes": names if is_whole else [],
            "matrix": [
                np.bincount(predicted[truth == row], minlength=len(names)).tolist()
                for row in numbers
                if is_whole
            ],
            "mistakes": [
                (names[a], names[b], count) for (a, b), count in pairs.most_common(_MOST_CONFUSIONS)
            ],
            "accuracy": right.sum() / support.sum(),
            "commonest": names[support.argmax()],
            "baseline": support.max() / support.sum(),
        },
        "thresholds": _of_thresholds(answers, support) if has_curves else None,
    }


def _of_labels(answers: Answers) -> dict[str, Any]:
    """Return a multi-label model's review: precision and recall for each label.

    A label counts as given where its probability is over a half.
    """
    from sklearn import metrics

    precision, recall, f1, support = metrics.precision_recall_fscore_support(
        answers.truth > 0.5, answers.predicted > 0.5, zero_division=np.nan
    )
    count = len(answers.names)
    shown = (
        range(count) if count <= _MOST_CLASSES else np.lexsort((-support, f1, support == 0))[:_MOST_CLASSES]
    )
    return {
        "class_count": count,
        "classes": [
            (answers.names[each], precision[each], recall[each], int(support[each])) for each in shown
        ],
        "thresholds": None,
    }


def _of_thresholds(answers: Answers, support: np.ndarray) -> dict[str, Any]:
    """Return the AUC, the average precision and their curves for finding the rarer of two classes, where
    precision tells the most.
    """
    from sklearn import metrics

    assert answers.probabilities is not None
    positive = int(support[1] <= support[0])
    truth = answers.truth == positive
    scores = answers.probabilities[:, positive]
    precision, recall, _ = metrics.precision_recall_curve(truth, scores)
    return {
        "positive": answers.names[positive],
        "auc": metrics.roc_auc_score(truth, scores),
        "average_precision": metrics.average_precision_score(truth, scores),
        "figure": review_figures.thresholds(
            metrics.roc_curve(truth, scores)[:2], (recall, precision), truth.mean()
        ),
    }


def _of_values(answers: Answers, timeline: Timeline | None) -> dict[str, Any]:
    """Return a regression's review: the errors of each target, and figures of its predictions against the truth."""
    from sklearn import metrics

    targets = []
    for name, truth, predicted in zip(
        answers.names[:_MOST_TARGETS], answers.truth.T, answers.predicted.T, strict=False
    ):
        targets.append(
            {
                "name": name,
                "mae": metrics.mean_absolute_error(truth, predicted),
                "rmse": metrics.root_mean_squared_error(truth, predicted),
                "r2": metrics.r2_score(truth, predicted) if len(truth) > 1 else np.nan,
                "forecast": timeline and review_figures.forecast(timeline, truth, predicted),
                "figure": review_figures.against_the_truth(truth, predicted),
            }
        )
    mean_error = float(np.abs(answers.truth - answers.truth.mean(axis=0)).mean())
    mae = metrics.mean_absolute_error(answers.truth, answers.predicted)
    return {"targets": targets, "target_count": len(answers.names), "mae": mae, "mean_error": mean_error}
