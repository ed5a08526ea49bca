"""Finds a loss that explodes in the lines that Keras's `fit` prints."""

from __future__ import annotations

import math
import re

_NEW_FIT_OR_LOSS = re.compile(r"Epoch 1/|(?<![\w])loss: (-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf))")
_RISE = 10


def explosion(log: str) -> str | None:
    """It counts once the loss is ten times what it began with, since a small loss may jump about."""
    first = lowest = None
    for found in _NEW_FIT_OR_LOSS.finditer(log):
        loss = float(found[1]) if found[1] else None
        if loss is None or first is None or lowest is None:
            first = lowest = loss
        elif first > 0 and (loss > _RISE * first or math.isnan(loss)):
            return f"the loss falls to {lowest:g}, and then rises to {loss:g}"
        else:
            lowest = min(lowest, loss)
    return None
