"""Lets Keras save and load the caller's layers and models that have no `get_config`, by their attributes."""

from __future__ import annotations

import base64
import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from macml.callbacks import keras_compat
from macml.callbacks.patching import patched

_SET_BY_KERAS = {"optimizer", "loss", "history", "jit_compile", "run_eagerly", "steps_per_execution", "built"}


def classes_without_config(model: keras.Model) -> set[type]:
    """Return the caller's own classes, among the model and its layers, that define no `get_config`."""
    stock = (keras.layers.Layer.get_config, keras.Model.get_config)
    classes = {type(layer) for layer in (model, *keras_compat.all_layers(model))}
    return {cls for cls in classes if cls.get_config in stock and not cls.__module__.startswith("keras.")}


@contextlib.contextmanager
def saving(classes: Iterable[type], dumps: Callable[[Any], bytes]) -> Iterator[None]:
    """Within the block, give these classes a `get_config` that describes each layer by its attributes and weights."""

    def get_config(layer: Any) -> dict[str, Any]:
        """Describe a layer by its own weights' shapes and its attributes, from which `_from_config` builds it again."""
        if getattr(layer, "_callable_losses", None):  # Keras 2 keeps a weight's regularizer in a closure.
            raise ValueError(f"{type(layer).__name__} has a regularizer of its own, and no get_config")
        weights = _own_weights(layer)
        places = {id(weight): place for place, weight in enumerate(weights)}

        def described(value: Any) -> Any:
            """Describe an attribute's value as JSON: a weight by its place, a Keras object by its config, and
            anything else pickled.
            """
            if id(value) in places:
                return {"weight": places[id(value)]}
            if isinstance(value, dict):
                return {"pairs": [[described(key), described(item)] for key, item in value.items()]}
            if isinstance(value, list | tuple):
                return {"list" if isinstance(value, list) else "tuple": list(map(described, value))}
            if hasattr(value, "get_config") and not isinstance(value, type):
                return {"keras": keras.saving.serialize_keras_object(value)}
            return {"pickled": base64.b64encode(dumps(value)).decode()}

        return {
            "name": layer.name,
            "trainable": layer.trainable,
            "dtype": layer.dtype_policy.name,
            "built": layer.built,
            "weights": [
                [list(one.shape), getattr(one.dtype, "name", one.dtype), one.trainable] for one in weights
            ],
            "penalties": [
                described(getattr(one, name, None))
                for one in weights
                for name in ("regularizer", "constraint")
            ],
            "attributes": [[name, described(value)] for name, value in _own_attributes(layer).items()],
        }

    with contextlib.ExitStack() as held:
        for cls in classes:
            held.enter_context(patched(cls, get_config=get_config, get_build_config=lambda layer: None))
        yield


@contextlib.contextmanager
def loading(classes: Iterable[type]) -> Iterator[None]:
    """Within the block, give these classes a `from_config` that reads what `saving` stored."""
    with contextlib.ExitStack() as held:
        for cls in classes:
            held.enter_context(patched(cls, from_config=classmethod(_from_config)))
        yield


def _from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
    """Build a layer from the attributes and weights in its config.

    Neither `__init__` nor `build` is called, since all that they made is here.
    """

    def made(described: dict[str, Any]) -> Any:
        """Rebuild an attribute's value from its description."""
        ((kind, content),) = described.items()
        if kind == "pairs":
            return {made(key): made(item) for key, item in content}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(made, content))
        if kind == "keras":
            return keras.saving.deserialize_keras_object(content, safe_mode=False)
        return weights[content] if kind == "weight" else pickle.loads(base64.b64decode(content))

    layer = cls.__new__(cls)
    _base_of(cls).__init__(layer, name=config["name"], trainable=config["trainable"], dtype=config["dtype"])
    penalties = map(made, config["penalties"])
    weights = [
        layer.add_weight(
            name=f"weight_{place}",
            shape=tuple(shape),
            dtype=dtype,
            initializer="zeros",
            trainable=trainable,
            regularizer=next(penalties),
            constraint=next(penalties),
        )
        for place, (shape, dtype, trainable) in enumerate(config["weights"])
    ]
    for name, described in config["attributes"]:
        setattr(layer, name, made(described))
    layer.built = config["built"]
    return layer


def _base_of(cls: type) -> Any:
    """Return `keras.Model` for a model's class, and otherwise `keras.layers.Layer`."""
    return keras.Model if issubclass(cls, keras.Model) else keras.layers.Layer


def _own_weights(layer: Any) -> list[Any]:
    """Return a layer's weights, without those of the layers and metrics inside it."""
    inner = [*(one for one in keras_compat.all_layers(layer) if one is not layer), *layer.metrics]
    of_others = {id(weight) for one in inner for weight in one.variables}
    return [weight for weight in layer.weights if id(weight) not in of_others]


def _own_attributes(layer: Any) -> dict[str, Any]:
    """Return a layer's attributes that are the caller's: the public ones that Keras does not set, and the
    private ones that its methods name.
    """
    of_keras = {*vars(_base_of(type(layer))(name="bare")), *_SET_BY_KERAS}
    classes = [cls for cls in type(layer).__mro__ if not cls.__module__.startswith(("keras.", "tensorflow."))]
    methods = [method for cls in classes for method in vars(cls).values() if hasattr(method, "__code__")]
    named = {name for method in methods for name in method.__code__.co_names}
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in of_keras
        and (name in named or not (name.startswith(("_", "stop_", "compiled")) or name.endswith("_function")))
    }
