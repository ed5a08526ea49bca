"""Loads the model that a run exported."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.worker.training.assembly.assembling import assemble


def load_trained(run: Path, config: dict[str, Any]) -> keras.Model:
    """`config` is the run's own. Its model may need the user's code, which is then imported as in training."""
    file, target = run / file_names.MODEL, config["model"]["_target_"]
    shipped = target.startswith("macml.")
    if not file.exists():
        model = assemble(config).model
        with np.load(run / file_names.WEIGHTS) as stored:
            model.set_weights(list(stored.values()))
        return model
    try:
        own = {} if shipped else _own_objects(target)
        return keras.models.load_model(file, custom_objects=own, compile=False, safe_mode=shipped)
    except (TypeError, ValueError, NotImplementedError, NameError) as error:
        if shipped:
            raise BadInput(f"{file} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    # Keras cannot rebuild it from its config, but the user's function can.
    model = assemble(config).model
    model.load_weights(file, skip_mismatch=False)
    return model


def _own_objects(target: str) -> dict[str, Any]:
    module = importlib.import_module(target.rpartition(".")[0])
    return {
        name: value
        for name, value in vars(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value)) and not value.__module__.startswith("keras")
    }
