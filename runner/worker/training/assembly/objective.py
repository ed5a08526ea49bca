"""The loss, the metrics and the class weights that suit a task and a model's output."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import operations
from macml.configs.spelling import suggestion
from macml.runner.data.instantiation import instantiate, locate
from macml.runner.errors import BadInput
from macml.runner.worker.training.assembly.outputs import ModelOutput


@dataclass(frozen=True)
class Objective:
    """The loss and the metrics of one output."""

    loss: Any
    metrics: list[Any]
    encode: Callable[[tf.Tensor], tf.Tensor] | None
    """What the loss needs done to the targets."""


def objective(
    loss: dict[str, Any],
    metrics: list[Any] | None,
    task: str,
    wanted: int,
    output: ModelOutput,
    name: str = "",
) -> Objective:
    """Choose the loss, the metrics and the encoding of the targets for one output.

    `wanted` is the number of classes, or of values.
    """
    width = output.shape[-1] if output.shape else 1
    binary = task == "classification" and wanted == 2 and width == 1
    if width is not None and width != wanted and not binary:
        noun = "classes" if task == "classification" else "target values"
        raise BadInput(
            f"The model's output{name and ' ' + name} has the shape {output.shape}, but the data has {wanted} "
            f"{noun}. End the model with Dense(num_outputs)."
        )
    chosen = own_loss(loss, output)
    smoothing = loss.get("label_smoothing", 0.0)
    from_logits = not output.probabilities
    encode: Callable[[tf.Tensor], tf.Tensor] | None = None
    if task not in ("classification", "multilabel"):
        if smoothing and chosen is None:
            raise BadInput("loss.label_smoothing is for classes, and this task is a regression.")
        default = keras.losses.MeanSquaredError()
        shown = keras.metrics.MeanAbsoluteError(name="mae")
    elif binary or task == "multilabel":
        default = keras.losses.BinaryCrossentropy(from_logits, smoothing)
        shown = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if from_logits else 0.5)
        encode = _as_column if binary and output.shape else None
    elif (smoothing and chosen is None) or _takes_one_hot(chosen):
        default = keras.losses.CategoricalCrossentropy(from_logits, smoothing)
        shown = keras.metrics.CategoricalAccuracy("accuracy")
        encode = functools.partial(tf.one_hot, depth=wanted)
    else:
        default = keras.losses.SparseCategoricalCrossentropy(from_logits)
        shown = keras.metrics.SparseCategoricalAccuracy("accuracy")
    if metrics is None:
        return Objective(chosen or default, [shown], encode)
    built = [shown if item == shown.name else metric(item) for item in metrics]
    if task in ("classification", "multilabel"):
        width = 1 if task == "multilabel" else width  # Each unit speaks for itself.
        built = [
            item if item is shown else _on_probabilities(item, wanted, width, from_logits) for item in built
        ]
    return Objective(chosen or default, built, encode)


def _as_column(labels: tf.Tensor) -> tf.Tensor:
    """Return labels as floats with a last axis of one, as a single output unit needs them."""
    return tf.cast(labels, tf.float32)[..., None]


def own_loss(node: dict[str, Any], output: ModelOutput | None) -> Any:
    """Build the loss that the config names, or return None if it names none.

    The loss learns from the model whether it gets logits.
    """
    if not node.get("_target_"):
        return None
    found = locate(node["_target_"], "loss._target_")
    offers = {} if output is None else {"from_logits": not output.probabilities}
    names = list(inspect.signature(found).parameters)
    if inspect.isclass(found) or len([name for name in names if name not in node]) < 2:
        return instantiate(node, "loss", offers=offers)
    keywords = {
        key: value for key, value in (offers | node).items() if key != "_target_" and key in (*names, *node)
    }
    return functools.update_wrapper(functools.partial(found, **keywords), found)


def _takes_one_hot(loss: Any) -> bool:
    """Return whether a loss needs one-hot targets.

    Keras's own losses do, but for the sparse one. A user's own gets the class numbers.
    """
    name = getattr(loss, "__name__", type(loss).__name__).lower()
    return loss is not None and loss.__module__.startswith("keras") and "sparse" not in name


def metric(item: Any) -> Any:
    """Build a Keras metric from one entry of `train.metrics`: a name, an import path or a config with a `_target_`."""
    if isinstance(item, dict):
        return instantiate(item, "train.metrics")
    if "." in item:
        found = locate(item, "train.metrics")
    else:
        classes = {name.lower(): name for name in dir(keras.metrics) if name[0].isupper()}
        short = {"mae": "MeanAbsoluteError", "mse": "MeanSquaredError", "rmse": "RootMeanSquaredError"}
        name = short.get(item.lower()) or classes.get(item.lower().replace("_", ""))
        if name is None:
            hint = _suggest_metric(item, [*short, *classes.values()])
            raise BadInput(f"train.metrics: Keras has no metric named {item}.{hint}")
        found = getattr(keras.metrics, name)
        if inspect.isclass(found):
            return instantiate({"_target_": f"keras.metrics.{name}", "name": item.lower()}, "train.metrics")
    return found() if inspect.isclass(found) else keras.metrics.MeanMetricWrapper(found, name=found.__name__)


def _suggest_metric(typed: str, class_names: list[str]) -> str:
    """Return the sentence that suggests a metric, preferring one whose name begins with what was typed."""
    names = [re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower() for name in class_names]
    if longer := [name for name in names if name.startswith(typed.lower())]:
        return f" Did you mean {min(longer, key=len)}?"
    return suggestion(typed, names) or " Use the name of a class in keras.metrics, or an import path."


def _on_probabilities(inner: Any, classes: int, width: int | None, from_logits: bool) -> Any:
    """Return a copy of a Keras metric that first converts logits and class numbers into what it expects.

    Precision on logits, or on both columns, is wrong in silence.
    """
    kind = type(inner).__name__
    if not type(inner).__module__.startswith("keras") or kind == "MeanMetricWrapper":
        return inner
    thresholded = hasattr(inner, "thresholds") or kind.startswith("Binary")
    squashes = from_logits and not inner.get_config().get("from_logits")
    ops = operations()

    # A class, so that it holds wherever Keras builds the metric again from its config, as under MLX.
    class OnProbabilities(type(inner)):  # type: ignore[misc]
        """The same metric, with its arguments converted first."""

        def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            """Convert logits to probabilities and the labels to this metric's form, and then update it."""
            if squashes:
                y_pred = ops.sigmoid(y_pred) if width == 1 else ops.nn.softmax(y_pred)
            if width != 1:
                if len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] == classes:
                    y_true = ops.argmax(y_true, -1)
                y_true = ops.reshape(ops.cast(y_true, "int32"), ops.shape(y_pred)[:-1])
                if classes == 2 and thresholded:
                    y_true = ops.cast(y_true, "float32")[..., None]
                    y_pred = y_pred[..., 1:]
                elif kind.endswith("IoU") and not kind.startswith("OneHot"):
                    y_pred = ops.argmax(y_pred, -1)
                elif not kind.startswith("Sparse"):
                    y_true = ops.one_hot(y_true, classes)
                    if sample_weight is not None and thresholded:
                        sample_weight = ops.reshape(sample_weight, [-1, 1])
            return super().update_state(y_true, y_pred, sample_weight=sample_weight)

    return OnProbabilities.from_config(inner.get_config())


def class_weights(setting: Any, classes: list[str] | None, labels: np.ndarray | None) -> np.ndarray:
    """Return a weight for each class, from a map or from `balanced`, which is scikit-learn's rule on the
    training part.
    """
    if classes is None:
        raise BadInput("train.class_weight needs a classification task with one output.")
    if setting == "balanced":
        if labels is None:
            raise BadInput(
                "A stream's classes cannot be counted. Give train.class_weight as a map, such as {0:1,1:3}."
            )
        counts = np.bincount(labels.ravel(), minlength=len(classes))
        return (counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))).astype(np.float32)
    weights = np.ones(len(classes), np.float32)
    for name, weight in setting.items():
        if str(name) not in classes:
            raise BadInput(
                f"train.class_weight names {name}, which is not a class.{suggestion(str(name), classes)}"
            )
        if not isinstance(weight, int | float) or weight < 0:
            raise BadInput(
                f"train.class_weight gives {name} the weight {weight}, which must be a number, 0 or more."
            )
        weights[classes.index(str(name))] = weight
    return weights
