"""Evenly spaced rows, for work that would take too long on all of them."""

from __future__ import annotations

import numpy as np


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Return up to `most` row numbers, spread evenly from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)
