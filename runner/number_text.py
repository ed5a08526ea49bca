"""Writes a score or a measurement as people do. The terminal, the reports and MLflow all use it."""

from __future__ import annotations

import math
from decimal import Decimal

_SMALLEST_IN_FULL = 1e-6
_LARGEST_IN_FULL = 1e15


def format_number(value: float, digits: int = 4) -> str:
    """Write a number with `digits` significant digits, such as "0.9833", or whole if it is larger, such as "14,918".

    Only a number whose zeros would be too many to count gets an exponent.
    """
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0:
        return "0"
    rounded = f"{value:.{digits}g}"
    if not _SMALLEST_IN_FULL <= abs(value) < _LARGEST_IN_FULL:
        return rounded
    if abs(float(rounded)) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    return f"{Decimal(rounded):,f}"
