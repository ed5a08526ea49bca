"""Keras 3 normalises a batch with a dozen ops, each a pass over it. One fused op does the same."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import shadow

_LEAST_EPSILON = 1.001e-5  # The op raises a smaller one to this.


def install() -> None:
    if not KERAS_3:
        return
    stock = keras.layers.BatchNormalization.call

    @functools.wraps(stock)
    def call(layer: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not (training and layer.trainable and mask is None and _fits(layer, inputs)):
            return stock(layer, inputs, training=training, mask=mask)
        channels = inputs.shape[-1]
        scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels)
        offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, scale, offset, epsilon=layer.epsilon
        )
        # The op's variance has Bessel's correction, and Keras's has not.
        count = tf.cast(tf.size(inputs) // channels, tf.float32)
        for moving, now in (
            (layer.moving_mean, mean),
            (layer.moving_variance, variance * (count - 1) / count),
        ):
            moving.assign(moving * layer.momentum + now * (1.0 - layer.momentum))
        return outputs

    shadow(keras.layers.BatchNormalization, call=call)


def _fits(layer: Any, inputs: Any) -> bool:
    plain = not (layer.synchronized or getattr(layer, "renorm", False)) and layer.epsilon >= _LEAST_EPSILON
    return plain and len(inputs.shape) == 4 and layer.axis in (-1, 3) and layer.compute_dtype == "float32"
