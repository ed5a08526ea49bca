"""A saved model to train further: its weights without its optimizer, and a choice of which layers learn."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras

from macml.callbacks.keras_compat import is_graph
from macml.runner.codec import keras_file
from macml.runner.data.instantiation import locate
from macml.runner.errors import BadInput
from macml.runner.models.ends import Shape, model_with_head
from macml.runner.records import file_names

_FIXED = ("preprocess", "whiten", "linear")
"""The frozen layers of the shipped models whose weights were computed, and never learnt."""


def build(
    input_shape: Shape,
    num_outputs: int,
    path: str,
    imports: Sequence[str] = (),
    trainable: bool | int | None = None,
    new_head: bool = False,
) -> keras.Model:
    """Load a saved model to train further, with a new last layer and with layers frozen if that is asked.

    `imports` names the modules that define the model's own layers.
    """
    model = _load(Path(path), imports)
    if new_head:
        model = _with_new_head(model, num_outputs)
    if trainable is not None:
        _set_trainable(model, trainable)
    if new_head:
        model.get_layer("output").trainable = True
    if not model.trainable_weights:
        raise BadInput(
            "Every layer of the model is frozen, so it cannot learn. Set model.trainable to true or a count of "
            "layers, or model.new_head=true."
        )
    return model


def _load(path: Path, imports: Sequence[str]) -> keras.Model:
    """Load the Keras model in a file or a run folder, with the custom layers of `imports`, or raise BadInput."""
    modules = [locate(module, "model.imports") for module in imports]
    # A run's Lambda layers are the user's own code. Those of a file from elsewhere may be anyone's.
    is_own = path.is_dir() and bool(modules)
    try:
        return keras_file.load(
            path / file_names.MODEL if path.is_dir() else path, modules, safe_mode=not is_own
        )
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        NameError,
        NotImplementedError,
        zipfile.BadZipFile,
    ) as error:
        raise BadInput(
            f"{path} cannot be loaded by Keras {keras.__version__}: {str(error).strip().splitlines()[0][:300]} If it "
            "has layers of your own, name the module that defines them: 'model.imports=[my_layers]'."
        ) from None


def _is_fixed(layer: keras.layers.Layer) -> bool:
    """Return whether a layer must stay frozen: a frozen BatchNormalization, or one whose weights were computed."""
    return not layer.trainable and (
        layer.name in _FIXED or isinstance(layer, keras.layers.BatchNormalization)
    )


def _with_new_head(model: keras.Model, num_outputs: int) -> keras.Model:
    """Return the model with a new Dense layer in place of its last one, and of the activation or rescaling after it."""
    weighted = [
        layer for layer in model.layers if layer.weights and not (_is_fixed(layer) and layer.name in _FIXED)
    ]
    if not (
        is_graph(model)
        and len(model.outputs) == 1
        and weighted
        and isinstance(weighted[-1], keras.layers.Dense)
    ):
        raise BadInput(
            "model.new_head replaces the last Dense layer of a Functional or Sequential model with one output, and "
            "this model does not end in one. Build its new head yourself, with model=custom."
        )
    if isinstance(model, keras.Sequential):
        inputs = features = keras.Input(model.inputs[0].shape[1:], dtype=model.inputs[0].dtype)
        for layer in model.layers[: model.layers.index(weighted[-1])]:
            features = layer(features)
    else:
        inputs = model.input
        features = weighted[-1].input
    return model_with_head(model.name, inputs, features, num_outputs)


def _set_trainable(model: keras.Model, trainable: bool | int) -> None:
    """Unfreeze all layers, none, or the last `trainable` of those that have weights.

    A BatchNormalization that was saved frozen stays so: new statistics would undo what the layers above
    learnt.
    """
    fixed = [layer for layer in model._flatten_layers() if _is_fixed(layer)]
    layers = [layer for layer in dict.fromkeys(_layers_with_weights(model)) if layer not in fixed]
    count = len(layers) if trainable is True else int(trainable)
    # Each by itself: to set a flag to the value it has reaches no sublayer.
    for layer in model._flatten_layers():
        layer.trainable = True
    for layer in (*layers[: max(0, len(layers) - count)], *fixed):
        layer.trainable = False


def _layers_with_weights(model: keras.Model) -> Iterator[keras.layers.Layer]:
    """Yield the layers that have weights, in order, with those of a nested model in its place."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers_with_weights(layer)
        elif layer.weights:
            yield layer
