"""Every difference between Keras 3 and Keras 2.15."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

KERAS_3 = int(keras.__version__.split(".")[0]) >= 3


def tf_variable(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """The layers at every depth, in the order that they were made, without the model or its metrics."""
    layers = model._flatten_layers(include_self=False, recursive=True)
    return [layer for layer in layers if not isinstance(layer, keras.metrics.Metric)]


def model_state(model: keras.Model) -> list[Any]:
    """The weights and the state of the random layers, without the metrics' counters."""
    counters = {id(variable) for variable in metric_state(model)}
    variables = [variable for variable in model.variables if id(variable) not in counters]
    if not KERAS_3:
        generators = (getattr(layer, "_random_generator", None) for layer in all_layers(model))
        variables += [g._generator.state for g in generators if getattr(g, "_generator", None) is not None]
    return list({id(variable): variable for variable in variables}.values())


def metric_state(model: keras.Model) -> list[Any]:
    return [variable for metric in model.metrics for variable in metric.variables]


def optimizer_state(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables if isinstance(variables, list) else variables())


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Create the moments, which Keras otherwise leaves to the first step."""
    if KERAS_3:
        if not optimizer.built:
            optimizer.build(variables)
    elif isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        optimizer._create_all_weights(variables)
    else:
        getattr(optimizer, "inner_optimizer", optimizer).build(variables)


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, training: bool) -> tf.Tensor:
    """The loss as the stock `train_step` computes it. On Keras 2 this also updates the loss metric."""
    if KERAS_3:
        return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weight, training=training)
    return model.compute_loss(x, y, y_pred, weight)


def has_own(model: keras.Model, method: str) -> bool:
    """Whether the model's class overrides a method of `keras.Model`, such as `train_step`."""
    return getattr(type(model), method) is not getattr(keras.Model, method)
