"""What a model's outputs are: their shapes, and whether they are logits or probabilities."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import is_graph, producer
from macml.runner.data.batching.batches import Batches


@dataclass(frozen=True)
class ModelOutput:
    """One output of a model: its shape, and whether it holds probabilities."""

    shape: tuple[int | None, ...]
    """Without the batch."""
    probabilities: bool


def inspect_outputs(model: keras.Model, train: Batches) -> Any:
    """Return a `ModelOutput` for the model's output, or a dict or list of them.

    A subclassed model is built by a call on two examples.
    """
    if not is_graph(model):
        x = tf.nest.map_structure(lambda array: tf.constant(array[:2]), train.sample(1)[0][0])
        result = model(x, training=False)
        if not is_graph(model):
            # Keras marks what softmax and sigmoid return, to recover their logits.
            return tf.nest.map_structure(
                lambda y: ModelOutput(tuple(y.shape[1:]), _holds_probabilities(y, model)), result
            )
    result = model.outputs[0] if isinstance(model, keras.Sequential) else model.output
    if isinstance(result, list | tuple) and len(result) == 1:
        result = result[0]
    return tf.nest.map_structure(
        lambda y: ModelOutput(tuple(y.shape[1:]), _ends_in_softmax_or_sigmoid(producer(y))), result
    )


def _holds_probabilities(y: tf.Tensor, model: keras.Model) -> bool:
    """Return whether a computed output holds probabilities: Keras has marked it so, or its rows sum to 1."""
    if hasattr(y, "_keras_logits"):
        return True
    values = np.asarray(y, np.float32)
    if values.ndim < 2 or values.shape[-1] < 2:
        return False
    return values.min() >= 0 and np.allclose(values.sum(-1), 1, 1e-3)


def _ends_in_softmax_or_sigmoid(layer: Any) -> bool:
    """Return whether a layer, or the last layer of a nested model, applies softmax or sigmoid."""
    if isinstance(layer, keras.Model) and layer.layers:
        return _ends_in_softmax_or_sigmoid(
            producer(layer.outputs[0]) if is_graph(layer) else layer.layers[-1]
        )
    if isinstance(layer, keras.layers.TimeDistributed):
        return _ends_in_softmax_or_sigmoid(layer.layer)
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    if isinstance(layer, keras.layers.Activation) and activation == "linear":
        return _ends_in_softmax_or_sigmoid(
            producer(layer.input)
        )  # The cast that ends a mixed-precision model.
    names = (activation, type(layer).__name__.lower(), str(getattr(layer, "symbol", "")).rpartition(".")[2])
    return any(name in ("softmax", "sigmoid") for name in names)


def in_target_units(model: keras.Model, targets: np.ndarray) -> tuple[keras.Model, float]:
    """Add a last layer that rescales a regression's standardised answers to the target's units, and return
    the model and the target's variance.

    Only a plain graph that ends in a linear Dense layer is changed: any other ending was chosen on purpose.
    """
    plain = type(model).__module__.startswith("keras") and is_graph(model) and len(model.outputs) == 1
    if not plain or targets.ndim > 2:
        return model, 1.0
    last = producer(model.outputs[0])
    if not isinstance(last, keras.layers.Dense) or last.activation.__name__ != "linear":
        return model, 1.0
    values = targets.reshape(len(targets), -1).astype(np.float64)
    spread = np.where(values.std(axis=0) > 0, values.std(axis=0), 1.0)
    scale = spread.squeeze().tolist()
    offset = values.mean(axis=0).squeeze().tolist()
    outputs = keras.layers.Rescaling(scale, offset, dtype="float32", name="target_units")(model.outputs[0])
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return keras.Model(inputs, outputs, name=model.name), float(np.mean(spread**2))
