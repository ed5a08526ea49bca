"""Compiles a model for its data: the optimizer and its schedule, the losses, the metrics and class weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.keras_compat import has_own
from macml.runner.codec.description import Description
from macml.runner.data.batching.batches import Batch
from macml.runner.data.instantiation import instantiate, locate, parameters
from macml.runner.data.source import Data
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell
from macml.runner.records.trained_run import SAVED
from macml.runner.worker.training.assembly.linear_start import on_top_of
from macml.runner.worker.training.assembly.objective import class_weights, metric, objective, own_loss
from macml.runner.worker.training.assembly.outputs import ModelOutput, in_target_units, inspect_outputs


def compile_model(model: keras.Model, data: Data, config: dict[str, Any]) -> tuple[keras.Model, Data, Any]:
    """Compile a model for its data as the config says, and return it with the data as its loss needs it, and
    what its outputs mean.
    """
    train = config["train"]
    if getattr(model, "optimizer", None) is not None:
        tell(
            "The model's own compile() is not used, since the config chooses the optimizer, the loss and the metrics."
        )
    task = data.description["task"]
    options: dict[str, Any] = {"optimizer": _optimizer(config, data.train.steps)}
    options |= {key: train[key] for key in ("jit_compile", "steps_per_execution") if train[key] is not None}
    if train["class_weight"] is not None:
        data = _weighted(data, train["class_weight"])
    outputs = inspect_outputs(model, data.train) if has_own(model, "call") else None
    automatic = "label_smoothing" in config["loss"] and not config["loss"]["_target_"]

    meaning: Any = "values"
    if task == "unsupervised" or outputs is None or not (automatic or config["loss"]["_target_"]):
        if not (has_own(model, "train_step") or has_own(model, "compute_loss") or _adds_loss(model, data)):
            raise BadInput(
                "There is nothing to minimise: the data has no targets or loss=none is set, and the model has no "
                "train_step, compute_loss or add_loss of its own."
            )
        if (loss := own_loss(config["loss"], None)) is not None:
            options["loss"] = loss
        if train["metrics"]:
            options["metrics"] = [metric(item) for item in train["metrics"]]
        if isinstance(outputs, ModelOutput):
            meaning = _meaning(task, outputs)
    elif task == "several":
        data, meaning = _compile_options_for_heads(model, data, outputs, config, options)
    else:
        if not isinstance(outputs, ModelOutput):
            raise BadInput("The model has several outputs, but the data has one target. Return one output.")
        chosen = objective(config["loss"], train["metrics"], task, data.num_outputs, outputs)
        options |= {"loss": chosen.loss, "metrics": chosen.metrics}
        meaning = _meaning(task, outputs)
        encode = chosen.encode
        if encode is not None:
            data = _with_targets(data, encode)
        # A saved head has already learnt its own units.
        fresh = config["model"]["_target_"] != SAVED or config["model"].get("new_head")
        shipped = fresh and config["model"]["_target_"].startswith("macml.")
        targets = data.train_targets if task == "regression" and train["scale_target"] and fresh else None
        variance = 1.0
        if train.get("linear_start") and shipped and data.baselines is not None:
            setting = train["class_weight"]
            classes = data.description.get("classes")
            weights = None if setting is None else class_weights(setting, classes, data.train_targets)
            linear = data.baselines.fit_linear(weights)
            data = dataclasses.replace(data, baselines=dataclasses.replace(data.baselines, linear=linear))
            model = on_top_of(linear, model, scaled=targets is not None)
            variance = 1.0 if targets is None else float(targets.var(axis=0, dtype="float64").mean()) or 1.0
        elif targets is not None:
            model, variance = in_target_units(model, targets)
        if automatic and variance != 1:
            options["loss_weights"] = [1 / variance]
    model.compile(**options)
    data = dataclasses.replace(data, description=_with_shapes(data.description, outputs))
    return model, data, meaning


def _with_shapes(description: Description, outputs: Any) -> Description:
    """Return the description with the shape of each of the model's outputs added."""
    if outputs is None or isinstance(outputs, ModelOutput):
        return {**description, "output_shape": None if outputs is None else list(outputs.shape)}
    names = list(outputs) if isinstance(outputs, dict) else [f"y{index}" for index in range(len(outputs))]
    heads = description.get("heads") or [{"name": name} for name in names]
    each = [outputs[head["name"]] for head in heads] if isinstance(outputs, dict) else outputs
    shapes = [list(output.shape) for output in each]
    return {**description, "heads": [{**h, "output_shape": s} for h, s in zip(heads, shapes, strict=False)]}


def _adds_loss(model: keras.Model, data: Data) -> bool:
    """Call the model on one batch, and return whether it adds a loss of its own with `add_loss`."""
    model(tf.nest.map_structure(tf.constant, data.train.sample(1)[0][0]))
    return bool(model.losses)


def _meaning(task: str, output: ModelOutput) -> str:
    """Return what an output holds: "values", "probabilities" or "logits"."""
    if task not in ("classification", "multilabel"):
        return "values"
    return "probabilities" if output.probabilities else "logits"


def _compile_options_for_heads(
    model: keras.Model, data: Data, outputs: Any, config: dict[str, Any], options: dict[str, Any]
) -> tuple[Data, Any]:
    """Put a loss and metrics for each of several outputs into `options`, and return the encoded data and what
    each output means.

    Outputs are matched by name where the targets have names.
    """
    heads = data.description["heads"]
    names = [head["name"] for head in heads]
    named = isinstance(data.num_outputs, dict)
    order = None
    if (
        named
        and isinstance(outputs, list | tuple)
        and set(getattr(model, "output_names", None) or ()) == set(names)
    ):
        order = list(model.output_names)
        outputs = dict(zip(order, outputs, strict=True))
    elif not named and isinstance(outputs, list | tuple) and len(outputs) == len(names):
        order = names
        outputs = dict(zip(names, outputs, strict=True))
    if not isinstance(outputs, dict) or set(outputs) != set(names):
        wanted = f"a dict with the keys {', '.join(names)}" if named else f"a list of {len(names)} outputs"
        raise BadInput(f"The data has several targets, so the model must return {wanted}.")
    chosen = {
        name: objective(
            config["loss"], config["train"]["metrics"], head["task"], head["size"], outputs[name], name
        )
        for name, head in zip(names, heads, strict=True)
    }

    def arranged(values: dict[str, Any]) -> Any:
        """Return values by output name as the model returns its outputs: as a dict, or as a list in its order."""
        return values if order is None else [values[name] for name in order]

    def encode(y: Any) -> Any:
        """Encode each of a batch's targets for its loss, and arrange them as the model's outputs are."""
        given = y if named else dict(zip(names, y, strict=True))
        done = arranged({name: (chosen[name].encode or tf.identity)(given[name]) for name in names})
        return done if order is None else tuple(done)

    options["loss"] = arranged({name: each.loss for name, each in chosen.items()})
    options["metrics"] = arranged({name: each.metrics for name, each in chosen.items()})
    # Prediction reads a list of outputs in the order of the heads.
    by_name = dict(zip(names, heads, strict=True))
    description: Description = {**data.description, "heads": [by_name[name] for name in order or names]}
    meaning = {name: _meaning(by_name[name]["task"], outputs[name]) for name in names}
    return dataclasses.replace(_with_targets(data, encode), description=description), meaning


def _with_targets(data: Data, encode: Any) -> Data:
    """Return the data with `encode` applied to the targets of every batch."""

    def change(batch: Batch) -> Batch:
        """Return a batch with its targets encoded."""
        return (batch[0], encode(batch[1]), *batch[2:])

    validation, test = (part and part.mapped(change) for part in (data.validation, data.test))
    return dataclasses.replace(data, train=data.train.mapped(change), validation=validation, test=test)


def _weighted(data: Data, setting: Any) -> Data:
    """Return the data with class weights as the training batches' sample weights.

    As in Keras, they bear on training alone.
    """
    table = class_weights(setting, data.description.get("classes"), data.train_targets)

    def weigh(batch: Batch) -> Batch:
        """Give each example of a batch its class's weight, times any weight that it had."""
        weight = tf.gather(table, batch[1])
        return batch[0], batch[1], weight * tf.cast(batch[2], tf.float32) if len(batch) > 2 else weight

    return dataclasses.replace(data, train=data.train.mapped(weigh))


def _optimizer(config: dict[str, Any], steps: int | None) -> Any:
    """Build the config's optimizer, with its learning-rate schedule stretched over the whole run."""
    node = {key: value for key, value in config["optimizer"].items() if value is not None}
    schedule = config["schedule"]
    if schedule.get("_target_"):
        if (rate := node.get("learning_rate")) is None:
            raise BadInput("A schedule starts from optimizer.learning_rate, so set that too.")
        offers = {"learning_rate": rate, "initial_learning_rate": rate}
        if steps is not None:
            offers |= dict.fromkeys(("total_steps", "decay_steps"), steps * config["train"]["epochs"])
        elif "total_steps" in parameters(locate(schedule["_target_"], "schedule._target_")):
            raise BadInput(
                "The schedule must know the length of an epoch. Set data.steps, or schedule=constant."
            )
        node["learning_rate"] = instantiate(schedule, "schedule", offers=offers)
    return instantiate(node, "optimizer")
