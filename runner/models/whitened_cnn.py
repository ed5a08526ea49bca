"""A convolutional network that learns small images in a few epochs, after airbench (Jordan 2024)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers

from macml.runner.models.ends import Shape, Statistics, input_layers, model_with_head

_PATCH = 2
_LEAST_VARIANCE = 5e-4
# Kept small and scaled up later, BatchNorm's scales and biases learn 16 times faster.
_NORM_SCALE = 0.25
_LOGIT_SCALE = 1 / 9


def build(
    input_shape: Shape,
    num_outputs: int,
    sample_inputs: Callable[[int], np.ndarray],
    filters: Sequence[int] = (32, 96, 192),
    activation: str = "relu",
    weight_decay: float = 1e-3,
    statistics: Statistics = None,
) -> keras.Model:
    """Build a CNN with a fixed whitening layer, and then two convolutions and a pooling for each entry of `filters`."""
    penalty = keras.regularizers.L2(weight_decay / 2) if weight_decay else None
    inputs, x = input_layers("whitened_cnn", input_shape, statistics, rank=3)
    kernel = _whitening_kernel(np.asarray(keras.Model(inputs, x)(sample_inputs(1000)), np.float64))
    whiten = layers.Conv2D(kernel.shape[-1], _PATCH, use_bias=False, trainable=False, name="whiten")
    x = layers.Activation("relu", name="whiten_relu")(whiten(x))
    whiten.set_weights([kernel])
    # A scale passes through ReLU and the next BatchNorm undoes it, which saves a pass over each output.
    scales_once = activation == "relu"
    for number, count in enumerate(filters, 1):
        for name in (f"block{number}_a", f"block{number}_b"):
            convolution = layers.Conv2D(
                count, 3, padding="same", use_bias=False, kernel_regularizer=penalty, name=f"{name}_conv"
            )
            x = convolution(x)
            convolution.set_weights([_identity_kernel(convolution.kernel.shape)])
            if name.endswith("a") and min(x.shape[1:3]) > 1:
                x = layers.MaxPooling2D(name=f"{name}_pool")(x)
            x = layers.BatchNormalization(
                momentum=0.9,
                epsilon=1e-4,
                gamma_initializer=keras.initializers.Constant(_NORM_SCALE),
                name=f"{name}_norm",
            )(x)
            if not scales_once:
                x = layers.Rescaling(1 / _NORM_SCALE, name=f"{name}_scale")(x)
            x = layers.Activation(activation, name=f"{name}_{activation}")(x)
    scale = _LOGIT_SCALE / _NORM_SCALE if scales_once else _LOGIT_SCALE
    x = layers.Rescaling(scale, name="scale")(layers.GlobalMaxPooling2D(name="pool")(x))
    return model_with_head("whitened_cnn", inputs, x, num_outputs, kernel_regularizer=penalty)


def _whitening_kernel(images: np.ndarray) -> np.ndarray:
    """Return a convolution kernel that whitens the patches of `images`.

    It holds their principal components at unit variance, with both signs so that ReLU loses nothing.
    """
    shape = (_PATCH, _PATCH, images.shape[-1])
    patches = np.lib.stride_tricks.sliding_window_view(images, (1, *shape)).reshape(-1, np.prod(shape))
    variances, components = np.linalg.eigh(patches.T @ patches / len(patches))
    scaled = components / np.sqrt(variances + _LEAST_VARIANCE)
    return np.concatenate([scaled, -scaled], axis=1).reshape(*shape, -1)


def _identity_kernel(shape: Sequence[int]) -> np.ndarray:
    """Return an initial kernel whose first filters each pass on one channel, so that the network starts out shallow.

    The other filters are random.
    """
    height, width, channels, filters = shape
    bound = (height * width * channels) ** -0.5
    kernel = np.random.uniform(-bound, bound, tuple(shape))
    kept = min(channels, filters)
    kernel[..., :kept] = 0
    kernel[height // 2, width // 2, range(kept), range(kept)] = 1
    return kernel
