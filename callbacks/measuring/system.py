"""Readings that the system may refuse. None is worth a run, so a failed one is only missing. No Keras here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def reading(read: Callable[[], _T]) -> _T | None:
    try:
        return read()
    # Not only psutil.Error: on macOS 27, `psutil.virtual_memory()` raises RuntimeError.
    except Exception:
        return None
