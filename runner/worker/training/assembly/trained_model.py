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
from macml.runner.records.run_folder import our_file
from macml.runner.records.trained_run import own_modules
from macml.runner.worker.training.assembly.assembling import assemble


def load_trained(run: Path, config: dict[str, Any] | None) -> keras.Model:
    """Load the model that a run exported, or build it again from the run's `config` and give it the saved weights.

    The model may need the user's code, which is then imported as in training. An export and a script's run have no
    config, and carry that code beside the model.
    """
    if config is None:
        return _load_without_a_config(run)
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


def _load_without_a_config(folder: Path) -> keras.Model:
    """Load a model with the definitions that were stored beside it, if it has any. Raises BadInput."""
    file = our_file(folder, file_names.MODEL)
    definitions = our_file(folder, file_names.DEFINITIONS)
    try:
        if definitions.exists():
            return keras_file.load_with_definitions(file, definitions)
        return keras_file.load(file, [], safe_mode=True)
    except (TypeError, ValueError, NotImplementedError, NameError, ImportError) as error:
        raise BadInput(f"{file} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
