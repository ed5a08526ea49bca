"""Supervised Keras training. Importing this starts neither TensorFlow nor MLflow."""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {
    "train": "api.runs",
    "predict": "api.runs",
    "fit": "api.function_fit",
    "Predictor": "api.predictor",
    "steps": "api.steps",
    "Summary": "records.story",
    "BadInput": "errors",
    "RunFailed": "errors",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
