"""Small models and their data, for tests that run inside a process with the device."""

import keras
import numpy as np
from keras import layers

from macml.callbacks.keras_compat import KERAS_3

X = np.random.default_rng(0).normal(size=(96, 8)).astype("float32")
Y = np.tanh(X[:, :2] + X[:, 2:4])


def mlp():
    return keras.Sequential(
        [
            keras.Input((8,)),
            layers.Dense(16, activation="relu", name="first"),
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.2, name="dropout"),
            layers.Dense(16, activation="relu", name="second"),
            layers.Dense(2, name="head"),
        ]
    )


def compiled(model, loss="mse"):
    """Without XLA, as on a Mac."""
    model.compile(keras.optimizers.Adam(**{} if KERAS_3 else {"jit_compile": False}), loss, jit_compile=False)
    return model


def values(variables):
    return [variable.numpy() for variable in variables]
