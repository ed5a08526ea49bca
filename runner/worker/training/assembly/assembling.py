"""From a resolved config to a compiled model and its data."""

from __future__ import annotations

import functools
import inspect
import math
import typing
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import is_graph, start_afresh
from macml.runner.codec.description import Description
from macml.runner.data.baselines import Baselines
from macml.runner.data.batching.batches import Batches
from macml.runner.data.instantiation import instantiate, locate, parameters
from macml.runner.data.source import Data, Request
from macml.runner.errors import BadInput
from macml.runner.records.trained_run import description_of, earlier_run
from macml.runner.worker.training.assembly.compiling import compile_model


@dataclass(frozen=True)
class Assembly:
    """All that a config job trains with: the compiled model, its batches, its callbacks and facts about the data."""

    model: keras.Model
    train: Batches
    validation: Batches | None
    test: Batches | None
    callbacks: list[keras.callbacks.Callback]
    data_name: str
    fingerprint: str
    description: Description
    baselines: Baselines | None = None
    ids: Any = None
    texts: list[str] | None = None
    lines: Any = None


def assemble(config: dict[str, Any]) -> Assembly:
    """Load a config's data, and build and compile its model.

    The same config gives the same layers, weights and batches in every process.
    """
    start_afresh(config["seed"])
    keras.mixed_precision.set_global_policy(config["train"]["precision"])
    data = load_data(config)
    inputs = data.train.dataset(0).element_spec[0]

    # Seeded again, so that the weights do not depend on what loading drew.
    keras.utils.set_random_seed(config["seed"])
    model = _build_model(config["model"], inputs, data)
    model, data, outputs = compile_model(model, data, config)

    described = _map_specs(inputs, lambda spec: {"shape": list(spec.shape[1:]), "dtype": spec.dtype.name})
    return Assembly(
        model=model,
        train=data.train,
        validation=data.validation,
        test=data.test,
        callbacks=_callbacks(config, data),
        data_name=data.name,
        fingerprint=data.fingerprint,
        description={"format": 1, **data.description, "inputs": described, "outputs": outputs},
        baselines=data.baselines,
        ids=data.ids,
        lines=data.lines,
        texts=data.texts,
    )


def load_data(config: dict[str, Any]) -> Data:
    """Load a config's data. For a model that is trained further, it is encoded as the earlier run's was."""
    node = config["data"]
    request = Request(config["train"]["batch_size"], config["seed"])
    earlier = earlier_run(config)
    if earlier is None or (trained := description_of(earlier)) is None:
        return _load_source(node, request)
    from macml.runner.data import continuing  # It imports pandas, which most data does without.

    new_head = config["model"].get("new_head", False)
    node = continuing.settings_as_trained(node, trained, new_head)
    data = _load_source(node, replace(request, encoding=trained.get("encoding")))
    return data if new_head else continuing.with_outputs_as_trained(data, trained)


def _load_source(node: dict[str, Any], request: Request) -> Data:
    """Call the data source that the `data` config names, or the user's own function, and return its data."""
    if not node["_target_"].startswith("macml."):
        from macml.runner.data import custom

        return custom.load(node, request)
    load = locate(node["_target_"], "data._target_")
    keys = typing.get_type_hints(load)["config"]
    return load(keys(**({"format": 1} if hasattr(keys, "format") else {}) | node), request)


def _map_specs(specs: Any, describe: Any) -> Any:
    """Apply `describe` to each tensor spec in a nest, and return the results as dicts and lists."""
    if isinstance(specs, dict):
        return {name: _map_specs(spec, describe) for name, spec in specs.items()}
    return (
        [_map_specs(spec, describe) for spec in specs] if isinstance(specs, tuple | list) else describe(specs)
    )


def _build_model(node: dict[str, Any], inputs: Any, data: Data) -> keras.Model:
    """Call the config's model function with the data's shapes, and check that the model fits the data."""
    sizes = {
        "input_shape": _map_specs(inputs, lambda spec: tuple(spec.shape[1:])),
        "num_outputs": data.num_outputs,
    }
    facts = data.facts | {"sample_inputs": functools.partial(_sample_inputs, data.train)}
    function = locate(node["_target_"], "model._target_")
    if inspect.isclass(function) or (callable(function) and sizes.keys() <= parameters(function)):
        model = instantiate(node, "model", offers=sizes | facts)
    else:
        model = instantiate(node, "model", *sizes.values(), offers=facts)
    if not isinstance(model, keras.Model):
        raise BadInput(f"{node['_target_']} must return a Keras model, but returned {type(model).__name__}.")
    if is_graph(model) and len(model.inputs) == 1 and isinstance(inputs, tf.TensorSpec):
        taken = tuple(model.inputs[0].shape)
        if not inputs.shape.is_compatible_with([None, *taken[1:]]):
            raise BadInput(
                f"The model takes examples of shape {taken[1:]}, but the data's are {sizes['input_shape']}."
            )
    return model


def _sample_inputs(train: Batches, count: int) -> Any:
    """Return the first `count` training inputs as arrays."""
    inputs = [batch[0] for batch in train.sample(math.ceil(count / (train.batch_size or 32)))]
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts)[:count], *inputs)


def _callbacks(config: dict[str, Any], data: Data) -> list[keras.callbacks.Callback]:
    """Build the config's callbacks, and refuse one that needs missing validation data or competes with the schedule."""
    callbacks = []
    for name, node in config["callbacks"].items():
        if node is None:
            continue
        callback = instantiate(node, f"callbacks.{name}")
        if not isinstance(callback, keras.callbacks.Callback):
            raise BadInput(f"callbacks.{name} needs a _target_ that makes a Keras callback.")
        if str(getattr(callback, "monitor", "")).startswith("val_") and data.validation is None:
            raise BadInput(
                f"callbacks.{name} watches {callback.monitor}, but there is no validation data. "
                f"Set data.validation, or callbacks.{name}.monitor=loss."
            )
        sets_rate = isinstance(
            callback, keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler
        )
        if sets_rate and config["schedule"].get("_target_"):
            raise BadInput(
                f"callbacks.{name} and the schedule both set the learning rate. Use schedule=constant."
            )
        callbacks.append(callback)
    return callbacks
