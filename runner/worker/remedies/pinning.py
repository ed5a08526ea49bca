"""`pin_to_cpu` and `cudnn_off`. They act on the Layer class, so they reach a model however it is built."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import avoid_cudnn

_CPU = "/device:CPU:0"
_SCOPE = "pinned_to_cpu"


def without_cudnn() -> None:
    @contextlib.contextmanager
    def scope(layer: keras.layers.Layer) -> Iterator[None]:
        avoid_cudnn(layer)
        yield

    _around_every_layer(scope)


def pin(names: frozenset[str]) -> None:
    @contextlib.contextmanager
    def scope(layer: keras.layers.Layer) -> Iterator[None]:
        if getattr(layer, "name", None) not in names:
            yield
            return
        for part in layer._flatten_layers():
            avoid_cudnn(part)
        with tf.device(_CPU), tf.name_scope(_SCOPE) if tf.inside_function() else contextlib.nullcontext():
            yield

    _around_every_layer(scope)
    _pin_gradients()


def _around_every_layer(
    scope: Callable[[keras.layers.Layer], contextlib.AbstractContextManager[None]],
) -> None:
    def within_it(method: Callable[..., Any]) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(method)
        def wrapper(layer: keras.layers.Layer, *args: Any, **kwargs: Any) -> Any:
            with scope(layer):
                return method(layer, *args, **kwargs)

        return wrapper

    for name in ("__call__", "add_weight", "build_from_config"):
        setattr(keras.layers.Layer, name, within_it(getattr(keras.layers.Layer, name)))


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
