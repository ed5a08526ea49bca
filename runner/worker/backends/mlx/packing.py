"""What MLX needs of a model beyond `model_transfer.py`: its config, compiled again for one kind of step."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import keras
from keras.src.saving import serialization_lib

from macml.callbacks.patching import wrap
from macml.runner.worker.state import model_transfer

_COMPILED = {"jit_compile": True, "run_eagerly": False, "steps_per_execution": 1, "auto_scale_loss": False}


def variable_groups(model: keras.Model, name: str) -> list[list[Any]]:
    """Return the variables of a "train", "test" or "predict" step, in the groups that Keras's stateless trainers take."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if name == "train":
        groups.append(model.optimizer.variables)
    if name != "predict":
        groups.append(model.metrics_variables)
    return [list(group) for group in groups]


def pack(model: keras.Model, name: str) -> bytes:
    """Serialise a model and how it is compiled for the step `name`, without its variables' values."""

    def save() -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's config, and that of the arguments of its `compile`."""
        with serialization_lib.ObjectSharingScope():
            config = keras.saving.serialize_keras_object(model)
            compiling = config.pop("compile_config", None) or {}
            metrics = getattr(model, "_compile_metrics", None)
            if metrics is not None:  # After a second compile(), the config keeps those of the first.
                given = {"metrics": metrics._user_metrics, "weighted_metrics": metrics._user_weighted_metrics}
                compiling |= keras.saving.serialize_keras_object(given)
            optimizer = model.optimizer if name == "train" else None
            compiling["optimizer"] = keras.saving.serialize_keras_object(optimizer)
        return config, {"optimizer": None} if name == "predict" else compiling

    packed = model_transfer.pack(model, save)
    # The path comes apart from the rest, which may need it to find the user's modules.
    return pickle.dumps((sys.path, cloudpickle.dumps((packed, _shapes(model, name)))))


def unpack(message: bytes, name: str, batch: Any) -> keras.Model:
    """Build the model that `pack` serialised, and compile it for the step `name` on `batch`."""

    def load(saved: tuple[dict[str, Any], dict[str, Any]]) -> keras.Model:
        """Build and compile the model from its two configs."""
        config, compiling = saved
        with serialization_lib.ObjectSharingScope():
            model = keras.saving.deserialize_keras_object(config, safe_mode=False)
            arguments = keras.saving.deserialize_keras_object(compiling, safe_mode=False)
        if not isinstance(model, keras.Function):
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])  # Only a call builds all of its layers.
        keras.Model.compile(model, **arguments | _COMPILED)
        return model

    sys.path[:], pickled = pickle.loads(message)
    packed, shapes = pickle.loads(pickled)
    model = packed.unpack(load)
    if name != "predict":
        model._symbolic_build(data_batch=batch)
    if _shapes(model, name) != shapes:
        raise ValueError(model_transfer.ANOTHER_MODEL)
    return model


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
