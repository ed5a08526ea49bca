"""Remedies that a layer is known to need on Metal once it gets a mask. They are taken before it can fail.

Only the worker sees the layers, so the supervisor cannot put these in the first plan.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import KERAS_3, avoid_cudnn
from macml.callbacks.patching import wrap
from macml.runner.policy.plan import Plan
from macml.runner.worker.remedies import effects, packed_masks


def install(taken: Callable[[str, str], None], packs_masks: bool = False) -> None:
    """Make recurrent and attention layers take their remedy as soon as they are called with a mask.

    `taken` hears the remedy and its reason at each call of a layer that needs one.
    """

    def recurrent(layer: keras.layers.Layer) -> None:
        """Keep a masked LSTM or GRU right on Metal, by packing its mask or by avoiding the fused kernel, and
        report which.
        """
        packs = packs_masks and KERAS_3
        if packs:
            packed_masks.install()
        else:
            avoid_cudnn(layer)
        taken("pack_masks" if packs else "cudnn_off", "tensorflow-metal's LSTM and GRU kernels ignore masks")

    def attention(layer: keras.layers.Layer) -> None:
        """Turn off constant folding for a masked attention layer, and report that."""
        effects.apply_to_tensorflow(Plan(remedies=("folding_off",)))
        taken("folding_off", "constant folding gives masked attention an op that tensorflow-metal lacks")

    _when_masked(keras.layers.LSTM, recurrent)
    _when_masked(keras.layers.GRU, recurrent)
    if KERAS_3:
        _when_masked(keras.layers.MultiHeadAttention, attention)
        _when_masked(keras.layers.GroupQueryAttention, attention)


def _when_masked(kind: Any, act: Callable[[keras.layers.Layer], None]) -> None:
    """Call `act` with each layer of this class that is about to be called with a mask."""

    def call(stock: Callable[..., Any], layer: keras.layers.Layer, /, *args: Any, **kwargs: Any) -> Any:
        """Call the layer, after running `act` on it if any argument is a mask, carries one or is ragged."""
        masks = [value for name, value in kwargs.items() if name.endswith("mask") and value is not False]
        inputs = tf.nest.flatten([args, list(kwargs.values())])
        masks += [getattr(tensor, "_keras_mask", None) for tensor in inputs]
        # Keras 2 gives the kernel a ragged input's row lengths as it does a mask's.
        masks += [tensor for tensor in inputs if isinstance(tensor, tf.RaggedTensor)]
        if any(mask is not None for mask in tf.nest.flatten(masks)):
            act(layer)
        return stock(layer, *args, **kwargs)

    wrap(kind, "__call__", call)
