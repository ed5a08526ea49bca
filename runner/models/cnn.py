"""A small convolutional network: one convolution and one pooling for each entry of `filters`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import keras
from keras import layers

from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head

LARGEST_FLATTENED_SIDE = 8


def build(
    input_shape: Shape,
    num_outputs: int,
    filters: Sequence[int] = (32, 64),
    units: int = 128,
    dropout: float = 0.3,
    statistics: Statistics = None,
) -> keras.Model:
    """Build a small convolutional network, with one convolution and one pooling for each entry of `filters`."""
    inputs, x = input_layers("cnn", input_shape, statistics, rank=3)
    for number, count in enumerate(filters, 1):
        x = layers.Conv2D(count, 3, padding="same", activation="relu", name=f"conv_{number}")(x)
        x = layers.MaxPooling2D(padding="same", name=f"pool_{number}")(x)
    if None in x.shape[1:]:
        x = layers.GlobalAveragePooling2D(name="pool")(x)
    else:
        # Keeps the dense layer small on large images.
        window = [math.ceil(side / LARGEST_FLATTENED_SIDE) for side in x.shape[1:3]]
        if max(window) > 1:
            x = layers.MaxPooling2D(window, padding="same", name="pool")(x)
        x = layers.Flatten(name="flatten")(x)
    x = layers.Dense(units, activation="relu", name="dense")(x)
    return model_with_head("cnn", inputs, layers.Dropout(dropout, name="dropout")(x), num_outputs)
