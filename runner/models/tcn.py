"""A temporal convolutional network (Bai et al. 2018): residual blocks of causal, dilated convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import keras
from keras import layers

from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head


def build(
    input_shape: Shape,
    num_outputs: int,
    filters: int = 32,
    kernel_size: int = 3,
    dilations: Sequence[int] = (1, 2, 4, 8),
    dropout: float = 0.0,
    statistics: Statistics = None,
    vocabulary_size: int | None = None,
) -> keras.Model:
    """Build a temporal convolutional network, with one residual block for each entry of `dilations`."""
    inputs, x = input_layers("tcn", input_shape, statistics, rank=2, vocabulary_size=vocabulary_size)
    x = layers.Conv1D(filters, 1, name="widen")(x)
    for number, dilation in enumerate(dilations, 1):
        y = x
        for name in (f"block{number}_a", f"block{number}_b"):
            y = layers.Conv1D(
                filters, kernel_size, padding="causal", dilation_rate=dilation, activation="relu", name=name
            )(y)
            if dropout:
                y = layers.SpatialDropout1D(dropout, name=f"{name}_dropout")(y)
        x = layers.Add(name=f"block{number}_add")([x, y])
    steps = x.shape[1]
    if steps is None or vocabulary_size:  # The last step may be padding.
        x = layers.GlobalMaxPooling1D(name="pool")(x)
    else:
        x = layers.Flatten(name="flatten")(layers.Cropping1D((steps - 1, 0), name="last_step")(x))
    return model_with_head("tcn", inputs, x, num_outputs)
