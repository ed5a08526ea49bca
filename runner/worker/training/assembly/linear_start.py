"""`train.linear_start`: the network learns only what a linear model leaves unexplained."""

from __future__ import annotations

import keras
import numpy as np

from macml.runner.data.baselines import Linear

# Not zero, which would leave the first step with no gradient for the GPU's check to compare.
_FIRST_SHARE = 0.1


def on_top_of(linear: Linear, model: keras.Model, scaled: bool) -> keras.Model:
    """Return a model that adds a shipped model's answer, which begins near zero, to that of a frozen linear layer."""
    last = model.get_layer("output")
    last.set_weights([weight * _FIRST_SHARE for weight in last.get_weights()])
    correction = model.outputs[0]
    x = model.inputs[0]
    if scaled:
        scale = linear.error.squeeze().tolist()
        correction = keras.layers.Rescaling(scale, dtype="float32", name="target_units")(correction)
    flat = keras.layers.Flatten(dtype="float32", name="linear_inputs")(x) if len(x.shape) > 2 else x
    frozen = keras.layers.Dense(len(linear.bias), trainable=False, dtype="float32", name="linear")
    total = keras.layers.Add(dtype="float32", name="sum")([frozen(flat), correction])
    frozen.set_weights([np.asarray(linear.kernel, np.float32), np.asarray(linear.bias, np.float32)])
    return keras.Model(x, total, name=model.name)
