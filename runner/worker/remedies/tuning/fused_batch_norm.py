"""Keras 3 normalises a batch with a dozen ops, each a pass over it. One fused op does the same."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import shadow
from macml.runner.worker.remedies.against_stock import agrees, example, with_gradients

_LEAST_EPSILON = 1.001e-5  # The op raises a smaller one to this.


def install(one_epsilon: bool = False) -> None:
    """Metal keeps one graph for each shape, with the epsilon that it first met. So there, only the first is fused."""
    if not KERAS_3:
        return
    stock, epsilons = keras.layers.BatchNormalization.call, list[float]()

    def results(config: dict[str, Any], rewritten: bool) -> list[Any]:
        layer = keras.layers.BatchNormalization(**config, name="example", dtype="float32")
        layer.build((None, 3, 3, 4))
        for weight in layer.trainable_weights:
            weight.assign(example(4))
        call = (
            functools.partial(_fused, layer) if rewritten else functools.partial(stock, layer, training=True)
        )
        return [*with_gradients(call, example(2, 3, 3, 4) / 50), *layer.get_weights()]

    @functools.wraps(stock)
    def call(layer: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if training and layer.trainable and mask is None and _fits(layer, inputs):
            epsilons[:] = epsilons if one_epsilon and epsilons else [layer.epsilon]
            config = {name: getattr(layer, name) for name in ("epsilon", "momentum", "center", "scale")}
            if layer.epsilon in epsilons and agrees(
                "BatchNorm", repr(config), functools.partial(results, config)
            ):
                return _fused(layer, inputs)
        return stock(layer, inputs, training=training, mask=mask)

    shadow(keras.layers.BatchNormalization, call=call)


def _fused(layer: Any, inputs: Any) -> Any:
    channels = inputs.shape[-1]
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels)
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels)
    outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, scale, offset, epsilon=layer.epsilon)
    # The op's variance has Bessel's correction, and Keras's has not.
    count = tf.cast(tf.size(inputs) // channels, tf.float32)
    for moving, now in ((layer.moving_mean, mean), (layer.moving_variance, variance * (count - 1) / count)):
        moving.assign(moving * layer.momentum + now * (1.0 - layer.momentum))
    return outputs


def _fits(layer: Any, inputs: Any) -> bool:
    plain = not (layer.synchronized or getattr(layer, "renorm", False)) and layer.epsilon >= _LEAST_EPSILON
    plain = plain and type(layer) is keras.layers.BatchNormalization and tf.inside_function()
    return plain and len(inputs.shape) == 4 and layer.axis in (-1, 3) and layer.compute_dtype == "float32"
