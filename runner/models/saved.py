"""A model from a .keras or .h5 file, with its weights and without its optimizer."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence

import keras

from macml.runner.data.instantiation import locate
from macml.runner.errors import BadInput
from macml.runner.models.ends import Shape


def build(input_shape: Shape, num_outputs: int, path: str, imports: Sequence[str] = ()) -> keras.Model:
    """`imports` names the modules that register the model's own layers."""
    for module in imports:
        locate(module, "model.imports")
    try:
        return keras.models.load_model(path, compile=False)
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"{path} cannot be loaded by Keras {keras.__version__}: {str(error).splitlines()[0][:300]} If it has "
            "layers of your own, name the module that registers them: 'model.imports=[my_layers]'."
        ) from None
