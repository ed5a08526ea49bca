"""`pin_to_cpu` and `cudnn_off`. They act on the Layer class, so they reach a model however it is built."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.blame import kind_of
from macml.callbacks.keras_compat import avoid_cudnn
from macml.callbacks.patching import wrap

_CPU = "/device:CPU:0"
_SCOPE = "pinned_to_cpu"


def without_cudnn() -> None:
    """Patch Keras so that every recurrent layer uses its plain loop, and not the cuDNN kernel."""

    @contextlib.contextmanager
    def scope(layer: keras.layers.Layer) -> Iterator[None]:
        """Turn a layer's cuDNN kernel off before it is built or called."""
        avoid_cudnn(layer)
        yield

    _around_every_layer(scope)


def pin(names: frozenset[str], by_kind: bool = False) -> None:
    """Patch Keras so that the layers of these names are built, run and differentiated on the CPU.

    `by_kind` takes in the later layers that run the same kernels, since a grid's next model has other names.
    """
    kinds: list[Any] = []

    @contextlib.contextmanager
    def scope(layer: keras.layers.Layer) -> Iterator[None]:
        """Place what a layer does on the CPU if it is pinned, and otherwise leave it alone."""
        is_named = getattr(layer, "name", None) in names
        if is_named and by_kind and kind_of(layer) not in kinds:
            kinds.append(kind_of(layer))
        if not (is_named or (kinds and kind_of(layer) in kinds)):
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
    """Patch every Keras layer so that it is called and built inside the context `scope(layer)`."""

    def within_it(stock: Callable[..., Any], layer: keras.layers.Layer, /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer's original method inside its scope."""
        with scope(layer):
            return stock(layer, *args, **kwargs)

    for name in ("__call__", "add_weight", "build_from_config"):
        wrap(keras.layers.Layer, name, within_it)


def _pin_gradients() -> None:
    """Patch `GradientTape` to place the gradient ops of pinned layers on the CPU.

    A tape gives them the name scope of their forward op, but not its device.
    """

    def gradient(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Compute gradients, with each op in a pinned layer's scope placed on the CPU."""
        if not tf.inside_function():
            return stock(*args, **kwargs)
        with tf.compat.v1.get_default_graph().device(lambda op: _CPU if _SCOPE in op.name else op.device):
            return stock(*args, **kwargs)

    wrap(tf.GradientTape, "gradient", gradient)
