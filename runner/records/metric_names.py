"""Guesses from a metric's name which way it improves.

A worker asks the Keras metric itself (`worker/state/metric_directions.py`). The name decides only where there is no
such object, as for a script's own variable, or where the object does not say.
"""

from __future__ import annotations

import re

_LOWER = re.compile(
    r"loss|error|mae|mse|mape|msle|entropy|hinge|divergence|logcosh|false_|poisson|perplexity|distance|deviance"
    r"|brier|regret|neg(ative)?_?log|(?<![a-z])(nll|wer|cer|eer|ppl|bpc|bpb|fid|ece|kld?|mase|crps|err|ce|bce)(?![a-z])"
)
_HIGHER = re.compile(
    r"acc|auc|precision|recall|f1|fbeta|f_score|iou|dice|r2|true_|sensitivity|specificity|similarity|correlation"
    r"|bleu|rouge|psnr|ssim|ndcg|kappa|reward"
)
# Keras puts an output's name in front of the metric's own, as in `error_type_accuracy`.
_ENDS_IN_A_KERAS_SCORE = re.compile(r"(^|_)(acc|accuracy|auc|precision|recall|f1_score|r2_score)(_\d+)?$")


def lower_is_better(metric: str) -> bool:
    """Return whether a metric's name sounds like a loss or an error. An unknown name does not."""
    name = metric.lower()
    return _LOWER.search(name) is not None and _ENDS_IN_A_KERAS_SCORE.search(name) is None


def is_known(metric: str) -> bool:
    """Return whether a metric's name holds a word that tells which way it improves."""
    return lower_is_better(metric) or _HIGHER.search(metric.lower()) is not None


def without_split(metric: str) -> str:
    """Return a metric's name without the `val_` or `test_` that says which data it was measured on."""
    return re.sub(r"^(val|test)_", "", metric)
