"""Differences between Keras 3 and Keras 2.15 that only the building of models meets."""

from __future__ import annotations

from typing import Any

import keras

from macml.callbacks.keras_stack import KERAS_3


def start_afresh(seed: int) -> None:
    """Restart the numbering of layers, and seed Python, NumPy, TensorFlow and Keras."""
    if KERAS_3:
        keras.backend.clear_session(free_memory=False)
    else:
        keras.backend.clear_session()
        # Otherwise dropout's state lives inside an op, where no checkpoint can reach it.
        keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(seed)


def is_graph(model: keras.Model) -> bool:
    """Whether the model is a built Functional or Sequential one, whose outputs are known without a call."""
    return bool(getattr(model, "outputs", None))


def producer(tensor: Any) -> Any:
    """The layer or operation that made a symbolic tensor."""
    return tensor._keras_history[0]


def operations() -> Any:
    """Functions of symbolic tensors that a saved model can load again, such as `not_equal`."""
    import tensorflow as tf

    return keras.ops if KERAS_3 else tf
