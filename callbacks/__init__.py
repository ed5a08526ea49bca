"""Keras callbacks that watch a device. Each works alone, in a plain `fit`, `evaluate` or `predict`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from macml.callbacks.memory import MemoryMonitor
    from macml.callbacks.parity import ParityCheck
    from macml.callbacks.placement import PlacementMonitor
    from macml.callbacks.step_time import StepTimeMonitor

__all__ = ["MemoryMonitor", "ParityCheck", "PlacementMonitor", "StepTimeMonitor"]

_MODULES = {
    "MemoryMonitor": "memory",
    "ParityCheck": "parity",
    "PlacementMonitor": "placement",
    "StepTimeMonitor": "step_time",
}


def __getattr__(name: str) -> Any:
    # Lazily, so that the supervisor can import `events` without starting TensorFlow.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
