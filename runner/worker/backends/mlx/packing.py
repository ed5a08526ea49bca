"""A model as bytes from which any back end can build it again, with the user's own classes and functions."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import keras
from keras.src.saving import object_registration, serialization_lib
from keras.src.utils import python_utils

from macml.callbacks.patching import patched, wrap

_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")
_ANOTHER_MODEL = "built again from its config, it has other layers or variables"
_COMPILED = {"jit_compile": True, "run_eagerly": False, "steps_per_execution": 1, "auto_scale_loss": False}


def variable_groups(model: keras.Model, name: str) -> list[list[Any]]:
    """Return the variables of a "train", "test" or "predict" step, in the groups that Keras's stateless trainers take."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    groups += [model.optimizer.variables] if name == "train" else []
    return [list(group) for group in groups + [model.metrics_variables] * (name != "predict")]


def pack(model: keras.Model, name: str) -> bytes:
    """Serialise a model's structure, compile settings and custom objects for the step `name`, without its
    variables' values.
    """
    own: dict[str, Any] = {}
    name_in_keras = object_registration.get_registered_name

    def key_of(thing: Any) -> str:
        """Return Keras's name for one of its own objects, or else keep the user's object under a unique key
        and return that.
        """
        if (getattr(thing, "__module__", None) or "").startswith("keras."):
            return name_in_keras(thing)
        key = f"{thing.__name__}_{id(thing)}"  # Two closures may share a name.
        own[key] = thing
        return key

    with (
        patched(object_registration, get_registered_name=key_of),
        # Keras would store a lambda's code, and lose the globals that it needs.
        patched(python_utils, func_dump=lambda function: (key_of(function), None, None)),
        serialization_lib.ObjectSharingScope(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(model)
        compiling = config.pop("compile_config", None) or {}
        if (
            metrics := getattr(model, "_compile_metrics", None)
        ) is not None:  # A second compile() keeps those of the first.
            given = {"metrics": metrics._user_metrics, "weighted_metrics": metrics._user_weighted_metrics}
            compiling |= keras.saving.serialize_keras_object(given)
        optimizer = model.optimizer if name == "train" else None
        compiling["optimizer"] = keras.saving.serialize_keras_object(optimizer)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    facts = {
        "config": config,
        "own": own,
        "compiling": {"optimizer": None} if name == "predict" else compiling,
        "settings": {setting: getattr(keras.config, setting)() for setting in _SETTINGS},
        "shapes": _shapes(model, name),
        # No config holds these.
        "layers_train": [layer.trainable for layer in model._flatten_layers()],
        "variables_train": [variable.trainable for variable in model.variables],
        "decays": inner and [inner._use_weight_decay(variable) for variable in model.trainable_variables],
    }
    return pickle.dumps((sys.path, cloudpickle.dumps(facts)))


def unpack(packed: bytes, name: str, batch: Any) -> keras.Model:
    """Build the model that `pack` serialised, and compile it for the step `name` on `batch`."""
    sys.path[:], pickled = pickle.loads(packed)
    facts = pickle.loads(pickled)
    for setting, value in facts["settings"].items():
        getattr(keras.config, f"set_{setting}")(value)
    own = facts["own"]
    with (
        keras.saving.custom_object_scope(own),
        patched(python_utils, func_load=lambda code, **_: own[code if isinstance(code, str) else code[0]]),
        serialization_lib.ObjectSharingScope(),
    ):
        model = keras.saving.deserialize_keras_object(facts["config"], safe_mode=False)
        compiling = keras.saving.deserialize_keras_object(facts["compiling"], safe_mode=False)
        if not isinstance(model, keras.Function):
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])  # Only a call builds all of its layers.
        _set_trainable(list(model._flatten_layers()), facts["layers_train"])
        _set_trainable(model.variables, facts["variables_train"])
        keras.Model.compile(model, **compiling | _COMPILED)
        if facts["decays"] and not all(facts["decays"]):
            pairs = zip(model.trainable_variables, facts["decays"], strict=True)
            inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
            inner.exclude_from_weight_decay([variable for variable, decays in pairs if not decays])
        if name != "predict":
            model._symbolic_build(data_batch=batch)
    if _shapes(model, name) != facts["shapes"]:
        raise ValueError(_ANOTHER_MODEL)
    return model


def _set_trainable(things: list[Any], flags: list[bool]) -> None:
    """Set each layer's or variable's `trainable` to its flag, or raise ValueError if their numbers differ."""
    if len(things) != len(flags):
        raise ValueError(_ANOTHER_MODEL)
    for thing, flag in zip(things, flags, strict=True):
        thing.trainable = flag


def _shapes(model: keras.Model, name: str) -> list[list[tuple[int, ...]]]:
    """Return the shape of each variable of a step, by group."""
    return [[tuple(variable.shape) for variable in group] for group in variable_groups(model, name)]


def weighing_as_tensorflow(model: keras.Model, batch: Any) -> Callable[[], contextlib.ExitStack]:
    """Return a function that patches the model to weigh its logged losses as TensorFlow does.

    Keras weighs each output's logged loss by the rows of a batch, as far as a trace knows them. TensorFlow
    knows those of the first `batch` that it meets, and gives a batch of any other size the weight 1.
    """
    rows = next(part for part in keras.tree.flatten(batch) if part is not None).shape[0]

    def update(stock: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        """Update a loss's metric, and drop the weight unless it is the size of the first batch."""
        return stock(value, sample_weight=sample_weight if sample_weight == rows else None)

    def install() -> contextlib.ExitStack:
        """Patch the metric of each output's loss, and return the stack that takes the patches off."""
        patches = contextlib.ExitStack()
        for metric in getattr(getattr(model, "_compile_loss", None), "metrics", ()):
            patches.callback(wrap(metric, "update_state", update))
        return patches

    return install
