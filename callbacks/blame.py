"""Finds the layers that an error or a graph node belongs to."""

from __future__ import annotations

import gc
from dataclasses import replace
from typing import Any

import keras

from macml.callbacks.detectors.placement import LayerTree, layer_of, nodes_in, parse_error
from macml.callbacks.events import Fault
from macml.callbacks.keras_compat import all_layers

_RANDOM = ("Rand", "AugMix", "CutMix", "MixUp")
_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


def locate(error_text: str, model: keras.Model | None) -> Fault:
    """Return a `Fault` that says where in the model a TensorFlow error lies: its op and its layer.

    Its kind is left to `diagnose`.
    """
    fault = parse_error(error_text)
    try:
        return fault if model is None else _with_layers(model, fault, nodes_in(error_text))
    except Exception:  # A half-made model must not hide the error that is being reported.
        return fault


def live(kind: type) -> list[Any]:
    """Return every live object of this class. It walks the heap, so it is for faults alone."""
    # Not isinstance, which would wake every lazy proxy on the heap.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def with_alike(fault: Fault) -> Fault:
    """Return the fault with every layer of any model blamed too that runs the same kernels as a blamed one.

    Each would otherwise cost an attempt.
    """
    layers = [layer for layer in live(keras.layers.Layer) if hasattr(layer, "name")] if fault.layers else []
    kinds = [kind_of(layer) for layer in layers if layer.name in fault.layers]
    alike = sorted(layer.name for layer in layers if kind_of(layer) in kinds)
    return replace(fault, layers=tuple(dict.fromkeys([*fault.layers, *alike])))


def layer_tree(owner: keras.layers.Layer) -> LayerTree:
    """Return the names of a model's layers, each with the tree of those inside it."""
    return {layer.name: layer_tree(layer) for layer in _children(owner)}


def blamable_layers(owner: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Return the layers that a user knows by name, at every depth, without the nested models themselves."""
    found = [inner for layer in _children(owner) for inner in (*blamable_layers(layer), layer)]
    return list({id(layer): layer for layer in found if not isinstance(layer, keras.Model)}.values())


def recurrent_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return the model's RNN and Bidirectional layers, at every depth."""
    return [layer for layer in blamable_layers(model) if isinstance(layer, _RECURRENT)]


def _children(owner: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Return the layers directly inside a model or a user's layer, without metrics and inputs."""
    # The insides of a stock layer, such as an LSTM's cell, go by its name.
    if type(owner).__module__.startswith("keras.") and not isinstance(owner, keras.Model):
        return []
    layers = owner._flatten_layers(include_self=False, recursive=False)
    return [
        layer for layer in layers if not isinstance(layer, (keras.metrics.Metric, keras.layers.InputLayer))
    ]


def _with_layers(model: keras.Model, fault: Fault, nodes: tuple[str, ...]) -> Fault:
    """Return the fault with the model's layer that holds the failing nodes, and whether they lie in the
    optimizer's update.
    """
    tree = layer_tree(model)
    owners = [name for node in nodes if (name := layer_of(node, model.name, tree))][:1]
    if fault.recurrent and not owners:
        owners = [layer.name for layer in recurrent_layers(model)]
    optimizer = getattr(getattr(model, "optimizer", None), "name", None)
    in_update = bool(optimizer and nodes and layer_of(nodes[0], model.name, {optimizer: {}}))
    return replace(fault, layers=tuple(owners), in_update=fault.in_update or in_update)


def kind_of(layer: keras.layers.Layer) -> tuple[type, Any]:
    """Return what decides which kernels a layer runs: its class, and its activation or function."""
    # What a Lambda runs is its function, as an Activation's is its activation.
    return type(layer), getattr(layer, "activation", None) or getattr(layer, "function", None)


def random_augmentation(model: keras.Model) -> tuple[str, ...]:
    """Return the names of the model's random augmentation layers, which a hang is put down to."""
    layers = all_layers(model)
    return tuple(
        one.name for one in layers if any(cls.__name__.startswith(_RANDOM) for cls in type(one).__mro__)
    )
