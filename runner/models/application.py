"""Any `keras.applications` model under a new head, with the preprocessing that its weights expect."""

from __future__ import annotations

import inspect
from typing import Any

import keras
import numpy as np
from keras import layers

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.models.ends import Shape, input_layers, model_with_head


def build(
    input_shape: Shape,
    num_outputs: int,
    name: str,
    weights: str | None = "imagenet",
    trainable: bool | None = None,
    size: int | None = None,
    augment: bool = False,
    dropout: float = 0.0,
) -> keras.Model:
    """Build the `keras.applications` model `name` under a new head, for images with values from 0 to 1."""
    known = [
        each for each in dir(keras.applications) if inspect.isfunction(getattr(keras.applications, each))
    ]
    if name not in known:
        raise BadInput(
            f"model.name is {name}, which keras.applications does not have.{suggestion(name, known)}"
        )
    constructor = getattr(keras.applications, name)
    inputs, x = input_layers("application", input_shape, rank=3)
    if x.shape[-1] not in (1, 3):
        raise BadInput(f"{name} takes grey or RGB images, but these have {x.shape[-1]} channels.")
    if size:
        x = layers.Resizing(size, size, name="resize")(x)
    x = layers.Rescaling(255.0, name="to_bytes")(x)
    if augment:
        x = layers.RandomFlip("horizontal", name="random_flip")(x)
        x = layers.RandomContrast(0.2, name="random_contrast")(x)
        x = layers.RandomBrightness(0.2, name="random_brightness")(x)
    x = _preprocessed(x, constructor)

    try:
        base = constructor(include_top=False, weights=weights, input_shape=tuple(x.shape[1:]), pooling="avg")
    except ValueError as error:
        raise BadInput(f"{name} cannot be built: {error} Check model.size and model.weights.") from None
    except Exception as error:
        if "URL fetch failure" not in str(error):  # Keras raises a bare Exception.
            raise
        raise BadInput(
            f"The ImageNet weights cannot be downloaded ({error}). Fetch that file another way and set "
            "model.weights=FILE, or train from scratch with model.weights=null."
        ) from None
    base.trainable = weights is None if trainable is None else trainable
    if weights is not None:
        # Fine-tuning on small batches would wreck the pretrained statistics.
        for layer in base.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.trainable = False
    x = base(x)
    if dropout:
        x = layers.Dropout(dropout, name="head_dropout")(x)
    return model_with_head("application", inputs, x, num_outputs)


def _preprocessed(x: Any, constructor: Any) -> Any:
    """Apply a model family's `preprocess_input` to `x`, as a frozen 1x1 convolution.

    Every family's preprocessing is affine in a pixel, so one stock layer can do its work.
    """
    preprocess = inspect.getmodule(constructor).preprocess_input  # type: ignore[union-attr]
    probes = np.concatenate([np.zeros((1, 3)), 255 * np.eye(3)]).astype(np.float32)
    answers = np.asarray(preprocess(probes.reshape(1, 1, 4, 3))).reshape(4, 3)
    matrix = (answers[1:] - answers[0]) / 255
    bias = answers[0]
    if x.shape[-1] == 1:
        matrix = matrix.sum(axis=0, keepdims=True)
    elif np.array_equal(matrix, np.eye(3)) and not bias.any():
        return x
    layer = layers.Conv2D(3, 1, trainable=False, name="preprocess")
    x = layer(x)
    layer.set_weights([matrix[None, None], bias])
    return x
