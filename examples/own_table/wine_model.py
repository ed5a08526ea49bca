"""A model of your own. The runner passes the sizes, and every further key of `model` in the config."""

import keras


def build(input_shape: tuple[int, ...], num_outputs: int, width: int = 32) -> keras.Model:
    inputs = keras.Input(input_shape)
    deep = keras.layers.Dense(width, activation="relu")(inputs)
    both = keras.layers.Concatenate()([inputs, deep])
    return keras.Model(inputs, keras.layers.Dense(num_outputs)(both))
