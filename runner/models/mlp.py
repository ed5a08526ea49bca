"""Dense layers over the flattened input."""

from __future__ import annotations

import keras

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head


def build(
    input_shape: Shape,
    num_outputs: int,
    units: int = 128,
    layers: int = 2,
    activation: str = "relu",
    dropout: float = 0.0,
    statistics: Statistics = None,
    vocabulary_size: int | None = None,
) -> keras.Model:
    """Build a network of dense layers over the flattened input, or over the mean embedding of tokens."""
    if not hasattr(keras.activations, activation):
        near = suggestion(activation, dir(keras.activations))
        raise BadInput(f"model.activation is {activation}, which Keras does not have.{near}")
    inputs, x = input_layers("mlp", input_shape, statistics, vocabulary_size=vocabulary_size)
    if vocabulary_size:
        x = keras.layers.GlobalAveragePooling1D(name="pool")(x)
    elif None in input_shape:
        raise BadInput(
            f"model=mlp needs examples of one shape, but they vary: {input_shape}. Try model=auto."
        )
    elif len(input_shape) != 1:
        x = keras.layers.Flatten(name="flatten")(x)
    for number in range(1, layers + 1):
        x = keras.layers.Dense(units, activation=activation, name=f"dense_{number}")(x)
        if dropout:
            x = keras.layers.Dropout(dropout, name=f"dropout_{number}")(x)
    return model_with_head("mlp", inputs, x, num_outputs)
