"""What keeps a model from moving, as far as the worker can tell without trying."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.comparing.step_graph import StepGraph
from macml.runner.worker.remedies.fused_updates import SCRATCH


class CannotMove(Exception):
    """Its text says why, as a clause about the model."""


def check_the_model(model: keras.Model, name: str, batch: Any) -> None:
    if not keras_compat.KERAS_3:
        raise CannotMove("it is built with Keras 2")
    if keras_compat.has_own(model, f"{name}_step"):
        raise CannotMove(f"it has its own {name}_step, which is written for TensorFlow")
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise CannotMove("it is set to run eagerly, and only a compiled step is safe there")
    for part in tf.nest.flatten(batch):
        if isinstance(part, tf.RaggedTensor | tf.SparseTensor):
            raise CannotMove("its batches are ragged or sparse")
        if part is not None and tf.convert_to_tensor(part).dtype == tf.string:
            raise CannotMove("its batches hold strings")


def check_the_graph(model: keras.Model, function: Any, variables: list[tf.Variable]) -> None:
    """`function` is the step as TensorFlow has traced it. The child would take these for constants, in silence."""
    if StepGraph(function).has_hidden_state:
        raise CannotMove("its step calls tf.random, or Python through tf.py_function")
    known = set(map(id, variables))
    if others := [v.name for v in function.variables if id(v) not in known and SCRATCH not in v.name]:
        raise CannotMove(
            f"its step uses the variable {others[0].partition(':')[0]}, which is not the model's"
        )
    if any(layer.compute_dtype == "float64" for layer in keras_compat.all_layers(model)):
        raise CannotMove("it computes in float64, which would be cut to float32")
