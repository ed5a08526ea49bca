"""Loads a saved model, with the layers and functions that the user's own modules define."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from types import ModuleType

import keras


def load(file: str | os.PathLike[str], modules: Iterable[ModuleType], *, safe_mode: bool) -> keras.Model:
    """Load a saved Keras model uncompiled, with the classes and functions of `modules` as its custom objects."""
    own = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value))
        and (value.__module__ or "").partition(".")[0] != "keras"
    }
    return keras.models.load_model(file, custom_objects=own, compile=False, safe_mode=safe_mode)
