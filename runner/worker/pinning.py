"""`pin_to_cpu` and `cudnn_off`. They act on the Layer class, so they reach a model however it is built."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_stack import avoid_cudnn

_CPU = "/device:CPU:0"
_SCOPE = "pinned_to_cpu"


def install(pinned: frozenset[str], *, no_cudnn: bool) -> None:
    def on_its_device(method: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(method)
        def wrapper(layer: keras.layers.Layer, *args: Any, **kwargs: Any) -> Any:
            is_pinned = getattr(layer, "name", None) in pinned
            if no_cudnn or is_pinned:
                for part in layer._flatten_layers() if is_pinned else [layer]:
                    avoid_cudnn(part)
            if not is_pinned:
                return method(layer, *args, **kwargs)
            with tf.device(_CPU), tf.name_scope(_SCOPE) if tf.inside_function() else contextlib.nullcontext():
                return method(layer, *args, **kwargs)

        return wrapper

    for name in ("__call__", "add_weight", "build_from_config"):
        setattr(keras.layers.Layer, name, on_its_device(getattr(keras.layers.Layer, name)))
    if pinned:
        _pin_gradients()


def _pin_gradients() -> None:
    """A tape gives a gradient op the name scope of its forward op, but not the device."""
    gradient = tf.GradientTape.gradient

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(gradient)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not tf.inside_function():
            return gradient(*args, **kwargs)
        with tf.compat.v1.get_default_graph().device(lambda op: _CPU if _SCOPE in op.name else op.device):
            return gradient(*args, **kwargs)

    tf.GradientTape.gradient = wrapper
