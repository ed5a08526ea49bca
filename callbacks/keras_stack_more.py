"""More differences between Keras 3 and Keras 2.15."""

from __future__ import annotations

import inspect
import types
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_stack import KERAS_3


def plain_variable(variable: tf.Variable) -> tf.Variable:
    """Without the wrapper that casts a Keras 2 weight under mixed precision."""
    return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable


def wrapped_like(wrapper: tf.Variable, plain: tf.Variable) -> tf.Variable:
    return type(wrapper)(plain)


def retrack(copied: Any) -> None:
    """Keras 3 remembers what a layer holds by id, and a copy holds other objects."""
    if KERAS_3 and type(copied).__name__ == "Tracker":
        copied.stored_ids = {name: set(map(id, store)) for name, (_, store) in copied.config.items()}


def owns_generator(layer: keras.layers.Layer) -> bool:
    """Whether the layer itself can draw random numbers."""
    return bool(layer._seed_generators) if KERAS_3 else hasattr(layer, "_random_generator")


def uses_xla(model: keras.Model) -> bool:
    # Not the property: on Keras 3, reading it decides the matter for an uncompiled model.
    return bool(getattr(model, "_jit_compile", False))


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    """The forward pass as the stock steps make it."""
    return model(x) if KERAS_3 and not model._call_has_training_arg else model(x, training=training)


def optimizer_like(optimizer: Any, xla: bool) -> Any:
    """A fresh optimizer of the same kind, at a fixed rate and without loss scaling."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    config = inner.get_config()
    if "jit_compile" in config:
        config["jit_compile"] = xla and config["jit_compile"]
    if "learning_rate" in config:
        # A schedule may not be rebuildable, and one that warms up from 0 would leave nothing to compare.
        config["learning_rate"] = 1e-3
    return type(inner).from_config(config)


def new_weight(value: Any, name: str) -> Any:
    """A variable that an optimizer accepts."""
    return (
        keras.Variable(value, dtype=value.dtype.name, name=name) if KERAS_3 else tf.Variable(value, name=name)
    )


def weight_name(weight: Any) -> str:
    return weight.path if KERAS_3 else weight.name.partition(":")[0]


def traced_graphs(step_function: Any) -> list[tf.Graph]:
    """The graphs that a model's `train_function` or its like has traced so far."""
    found, pending, seen = [], [step_function], set()
    # Keras 3 keeps the `tf.function` inside plain Python closures.
    while pending:
        function = pending.pop()
        if id(function) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, tf.types.experimental.GenericFunction):
            found += [concrete.graph for concrete in function._function_cache.values()]
        elif isinstance(function, types.FunctionType):
            pending += inspect.getclosurevars(function).nonlocals.values()
    return found
