"""The CIFAR ResNet of He et al. 2015, with a 1x1 convolution on the shortcuts that change shape."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers

from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head


def build(
    input_shape: Shape,
    num_outputs: int,
    depth: int = 20,
    width: int = 16,
    weight_decay: float = 1e-4,
    batch_norm_momentum: float = 0.9,
    statistics: Statistics = None,
) -> keras.Model:
    """Build the CIFAR ResNet: three stages of residual blocks, `depth` layers in all."""
    # The paper's decay passes through the momentum, as an L2 penalty does and SGD's `weight_decay` does not.
    penalty = keras.regularizers.L2(weight_decay / 2) if weight_decay else None

    def convolve(x: Any, filters: int, size: int, stride: int, name: str) -> Any:
        """Apply a convolution and then batch normalisation to `x`."""
        x = layers.Conv2D(
            filters,
            size,
            strides=stride,
            padding="same",
            use_bias=False,
            kernel_initializer="he_normal",
            kernel_regularizer=penalty,
            name=f"{name}_conv",
        )(x)
        return layers.BatchNormalization(momentum=batch_norm_momentum, epsilon=1e-4, name=f"{name}_norm")(x)

    inputs, x = input_layers("resnet", input_shape, statistics, rank=3)
    x = layers.Activation("relu", name="stem_relu")(convolve(x, width, 3, 1, "stem"))
    for stage in range(3):
        for block in range((depth - 2) // 6):
            name = f"stage{stage + 1}_block{block + 1}"
            filters = width << stage
            stride = 2 if stage and not block else 1
            y = layers.Activation("relu", name=f"{name}_a_relu")(convolve(x, filters, 3, stride, f"{name}_a"))
            y = convolve(y, filters, 3, 1, f"{name}_b")
            shortcut = x if stride == 1 else convolve(x, filters, 1, stride, f"{name}_shortcut")
            x = layers.Activation("relu", name=f"{name}_relu")(layers.Add(name=f"{name}_add")([shortcut, y]))
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return model_with_head("resnet", inputs, x, num_outputs, kernel_regularizer=penalty)
