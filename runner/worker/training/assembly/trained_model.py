"""Loads the model that a run exported."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.runner.codec import keras_file
from macml.runner.data.instantiation import locate
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.trained_run import own_modules
from macml.runner.worker.training.assembly.assembling import assemble


def load_trained(run: Path, config: dict[str, Any]) -> keras.Model:
    """Load the model that a run exported, or build it again from the run's `config` and give it the saved weights.

    The model may need the user's code, which is then imported as in training.
    """
    file = run / file_names.MODEL
    modules = own_modules(config)
    if not file.exists():
        model = assemble(config).model
        with np.load(run / file_names.WEIGHTS) as stored:
            model.set_weights(list(stored.values()))
        return model
    try:
        return keras_file.load(file, [locate(name, "model") for name in modules], safe_mode=not modules)
    except (TypeError, ValueError, NotImplementedError, NameError) as error:
        if not modules:
            raise BadInput(f"{file} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    # Keras cannot rebuild it from its config, but the user's function can.
    model = assemble(config).model
    model.load_weights(file, skip_mismatch=False)
    return model
