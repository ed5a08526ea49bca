"""Keras 3 normalises a batch with a dozen ops, each a pass over it. One fused op does the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import wrap
from macml.runner.worker.remedies.rewrites import may_rewrite

_LEAST_EPSILON = 1.001e-5  # The op raises a smaller one to this.


def install(one_epsilon: bool = False) -> None:
    """Offer the fused op for BatchNormalization in training.

    Metal keeps one graph for each shape, with the epsilon that it first met. So with `one_epsilon`, only the layers
    that have the first layer's epsilon are fused.
    """
    if not KERAS_3:
        return
    first_epsilon: list[float] = []

    def normalise(
        stock: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        """Call a BatchNormalization layer with the fused op where that fits and is allowed, or else as Keras does."""
        if training is True and layer.trainable and mask is None and _can_fuse(layer, inputs):
            if not first_epsilon:
                first_epsilon.append(layer.epsilon)
            if (not one_epsilon or layer.epsilon == first_epsilon[0]) and may_rewrite("BatchNorm"):
                return _normalise_fused(layer, inputs)
        return stock(layer, inputs, training=training, mask=mask)

    wrap(keras.layers.BatchNormalization, "call", normalise)


def _normalise_fused(layer: Any, inputs: Any) -> Any:
    """Normalise a training batch with the fused op, and update the layer's moving statistics."""
    channels = inputs.shape[-1]
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels)
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels)
    outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, scale, offset, epsilon=layer.epsilon)
    # The op's variance has Bessel's correction, and Keras's has not.
    count = tf.cast(tf.size(inputs) // channels, tf.float32)
    for moving, now in ((layer.moving_mean, mean), (layer.moving_variance, variance * (count - 1) / count)):
        moving.assign(moving * layer.momentum + now * (1.0 - layer.momentum))
    return outputs


def _can_fuse(layer: Any, inputs: Any) -> bool:
    """Return whether this is a plain float32 BatchNormalization over the last axis of a batch of images."""
    if type(layer) is not keras.layers.BatchNormalization or layer.compute_dtype != "float32":
        return False
    if layer.synchronized or getattr(layer, "renorm", False) or layer.epsilon < _LEAST_EPSILON:
        return False
    return tf.inside_function() and len(inputs.shape) == 4 and layer.axis in (-1, 3)
