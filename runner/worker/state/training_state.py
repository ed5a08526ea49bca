"""Every variable that a step changes, by position, as NumPy arrays and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import ml_dtypes
import numpy as np

from macml.callbacks import keras_compat
from macml.runner.errors import BadInput

if keras_compat.ON_TORCH:
    from macml.runner.worker.state import torch_variables

Arrays = dict[str, np.ndarray]
_OTHER_MODEL = (
    "The model or its optimizer no longer matches the checkpoint. Undo the change, or start a new run."
)


class Mismatch(BadInput):
    """Raised for a checkpoint of another model, or of other data."""


def variables_of(model: keras.Model) -> dict[str, Any]:
    """Return the variables of a model, its optimizers and its metrics, by names such as `model/0`.

    Under PyTorch, the global random generators are among them, since dropout draws from those.
    """
    # A model with its own train_step may hold several optimizers.
    optimizers = {id(value): value for value in vars(model).values() if hasattr(value, "apply_gradients")}
    groups = {
        "model": keras_compat.model_state(model),
        "optimizer": [
            v for optimizer in optimizers.values() for v in keras_compat.optimizer_state(optimizer)
        ],
        "metrics": keras_compat.metric_state(model),
    }
    if keras_compat.ON_TORCH:
        groups["model"] += torch_variables.list_buffers(model)
        groups["random"] = torch_variables.list_random_state()
    return {f"{group}/{index}": v for group, variables in groups.items() for index, v in enumerate(variables)}


def capture(model: keras.Model) -> Arrays:
    """Return the values of the variables of a model, its optimizers and its metrics, as named arrays."""
    return read(variables_of(model))


def read(variables: Mapping[str, Any]) -> Arrays:
    """Return the values of variables as NumPy arrays, under the same names."""
    arrays = {name: keras_compat.to_numpy(variable) for name, variable in variables.items()}
    return {name: array.astype(bytes) if array.dtype == object else array for name, array in arrays.items()}


def write(variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Assign each variable the array of its name.

    Raise Mismatch, before changing anything, unless each has one of its shape.
    """
    if any(name not in arrays or arrays[name].shape != tuple(v.shape) for name, v in variables.items()):
        raise Mismatch(_OTHER_MODEL)
    for name, variable in variables.items():
        array = arrays[name]
        if array.dtype.kind == "V":  # NumPy stores bfloat16 as raw bytes.
            array = array.view(ml_dtypes.bfloat16)
        target = variable if keras_compat.ON_TORCH else keras_compat.tf_variable(variable)
        with keras_compat.unobserved():
            target.assign(array)


def create_variables(model: keras.Model, element_spec: Any) -> None:
    """Make Keras create the model's metrics and its optimizer's moments, by tracing a step and running none."""
    import tensorflow as tf

    own_step = keras_compat.has_own(model, "train_step")
    step = type(model).train_step if own_step else type(model).test_step
    tf.function(lambda batch: step(model, batch)).get_concrete_function(element_spec)
    if not own_step:
        keras_compat.build_optimizer(model.optimizer, model.trainable_variables)


def restore(model: keras.Model, arrays: Arrays) -> None:
    """Assign a checkpoint's arrays to the model, its optimizers and its metrics, or raise Mismatch if they do not fit."""
    variables = variables_of(model)
    if {name for name in arrays if not name.startswith("callbacks/")} != variables.keys():
        raise Mismatch(_OTHER_MODEL)
    write(variables, arrays)


def weights_are_finite(model: keras.Model, captured: dict[str, np.ndarray] | None = None) -> bool:
    """Return whether no trainable weight is NaN or infinite. `captured` spares reading them from the device again."""
    state = enumerate(keras_compat.model_state(model) if captured else ())
    known = {id(variable): (captured or {})[f"model/{index}"] for index, variable in state}
    values = (known[id(w)] if id(w) in known else keras_compat.to_numpy(w) for w in model.trainable_weights)
    return all(np.isfinite(value).all() for value in values)
