"""Which way a metric improves, by its name."""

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


def lower_is_better(metric: str) -> bool:
    return _LOWER.search(metric.lower()) is not None


def is_known(metric: str) -> bool:
    return lower_is_better(metric) or _HIGHER.search(metric.lower()) is not None
