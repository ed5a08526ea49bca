"""Small models for Keras on PyTorch, each of which meets one kind of fault that the users of MPS have reported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

_CLASSES = 4


@dataclass(frozen=True)
class MpsProbe:
    """A model to be trained for a few steps. The guard's own checks of its ops are the test."""

    name: str
    shape: tuple[int, ...]
    apply_layers: Callable[[Any], Any]

    def train(self) -> None:
        """Train the model on whole batches and a short one, and predict with it.

        Random numbers will do: what is judged is the device against the CPU, and never the model.
        """
        inputs = keras.Input(self.shape)
        model = keras.Model(inputs, layers.Dense(_CLASSES)(layers.Flatten()(self.apply_layers(inputs))))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        random = np.random.default_rng(0)
        x = random.normal(size=(19, *self.shape)).astype("float32")
        model.fit(x, random.integers(_CLASSES, size=len(x)), batch_size=8, verbose=0)
        model.predict(x, verbose=0)


def _permute_and_split(x: Any) -> Any:
    """Return a layer's output in two halves that are permuted, so that its gradient has unusual strides."""
    first, second = keras.ops.split(layers.Dense(8, "tanh")(x), 2, axis=-1)
    return keras.ops.transpose(layers.Activation("tanh")(first), (0, 2, 1)) * keras.ops.transpose(
        second, (0, 2, 1)
    )


# The numbers are those of PyTorch's issues.
MPS_PROBES = (
    MpsProbe("dense layers, with a short last batch", (16,), lambda x: layers.Dense(32, "relu")(x)),  # 177116
    MpsProbe("gradients of permuted tensors", (6, 8), _permute_and_split),  # 175188
    MpsProbe(  # 188335
        "depthwise convolution and BatchNorm",
        (8, 8, 4),
        lambda x: layers.MaxPooling2D()(layers.BatchNormalization()(layers.DepthwiseConv2D(3)(x))),
    ),
    MpsProbe("3D convolution", (4, 4, 4, 2), lambda x: layers.Conv3D(4, 3)(x)),  # 197114
    MpsProbe("a dense layer with 50,257 columns", (8,), lambda x: layers.Dense(50_257)(x)),  # 153957
    MpsProbe(
        "masked attention", (6, 8), lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    ),  # 151667
    MpsProbe("LSTM", (6, 8), lambda x: layers.LSTM(8)(x)),  # 141287, for its initializer
)
