"""Marks, in a graph that is being traced, the gradients that an optimizer is given.

A check can then compare the gradients themselves, and hand both devices' optimizers the same ones. Without that,
Adam would blow up the rounding in a gradient that is truly zero, and hide a true error in any other.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from macml.callbacks.comparing.step_graph import MARK
from macml.callbacks.keras_compat import KERAS_3, optimizer_updates, weight_name
from macml.callbacks.patching import wrap

_updating = threading.local()


def install() -> contextlib.ExitStack:
    """Patch every optimizer to mark its gradients while a graph is traced.

    The patches last until the returned stack is closed.
    """
    patches = contextlib.ExitStack()
    for cls, name in optimizer_updates():
        patches.callback(wrap(cls, name, _with_marks))
    return patches


def _with_marks(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an optimizer's update with each gradient passed through a named marker op, if a graph is being traced."""
    # An optimizer that scales the loss passes the gradients on to another.
    if not args or tf.executing_eagerly() or getattr(_updating, "now", False):
        return stock(optimizer, *args, **kwargs)
    given = list(args[0])
    rest = args[1:]
    if KERAS_3:
        weights = (rest[0] if rest else kwargs.get("trainable_variables")) or ()
        names = dict(enumerate(map(weight_name, weights))) if isinstance(weights, (list, tuple)) else {}
        given = [_mark(gradient, names.get(index, f"weight_{index}")) for index, gradient in enumerate(given)]
    else:
        given = [(_mark(gradient, weight_name(weight)), weight) for gradient, weight in given]
    _updating.now = True
    try:
        return stock(optimizer, given, *rest, **kwargs)
    finally:
        _updating.now = False


def _mark(gradient: Any, weight: str) -> Any:
    """Pass a gradient through an identity op that is named after its weight."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_mark(gradient.values, weight), gradient.indices, gradient.dense_shape)
    if not isinstance(gradient, tf.Tensor):
        return gradient
    return tf.identity(gradient, name=MARK + re.sub(r"[^A-Za-z0-9_-]", ".", weight))
