"""Keras callbacks that watch a device. Each works alone, in a plain `fit`, `evaluate` or `predict`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["MemoryMonitor", "ParityCheck", "PlacementMonitor", "StepTimeMonitor"]

# A callback is imported only when it is first used, so that the supervisor can import `events` without
# starting TensorFlow. Editors and type checkers read the first branch, and Python runs the second.
if TYPE_CHECKING:
    from macml.callbacks.memory import MemoryMonitor
    from macml.callbacks.parity import ParityCheck
    from macml.callbacks.placement import PlacementMonitor
    from macml.callbacks.step_time import StepTimeMonitor
else:
    _MODULE_OF = {
        "MemoryMonitor": "memory",
        "ParityCheck": "parity",
        "PlacementMonitor": "placement",
        "StepTimeMonitor": "step_time",
    }

    def __getattr__(name: str) -> object:
        """Import the module that defines a callback, and return the class of that name."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        """List the callbacks, imported or not, and the module's own special attributes."""
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
