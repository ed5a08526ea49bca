"""Which layer made each node of a step's graph. The step may run any number of models, and nobody says which."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from macml.callbacks.blame import blamable_layers, live, recurrent_layers
from macml.callbacks.comparing.step_graph import StepGraph, Tap, is_backward
from macml.callbacks.events import Fault
from macml.callbacks.keras_compat import plain_variable, tf_variable

_SUFFIX = re.compile(r"_\d+$")
_FLOATS = {dtype.as_datatype_enum for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}


def models_in(function: Any) -> list[keras.Model]:
    """Return the live models whose weights a traced function reads."""
    read = _variables_read(function)
    return [
        model
        for model in live(keras.Model)
        if any(_has_weights_in(layer, read) for layer in blamable_layers(model))
    ]


def _variables_read(function: Any) -> set[int]:
    """Return the ids of the variables that a traced function reads."""
    return {id(plain_variable(variable)) for variable in function.variables}


def _has_weights_in(layer: keras.layers.Layer, read: set[int]) -> bool:
    """Return whether any of a layer's weights is among the variables of these ids."""
    return any(id(plain_variable(tf_variable(weight))) in read for weight in layer.weights)


class LayerScopes:
    """Maps the nodes of a traced function to the layers that made them, by their name scopes."""

    def __init__(self, function: Any) -> None:
        self._models = models_in(function)
        self._graph = StepGraph(function)
        self._layers = {layer.name: layer for model in self._models for layer in blamable_layers(model)}
        # Some releases of Keras 3 open every scope twice, and then the scope `dense_1` is the layer `dense`.
        scopes = {scope for node in self._graph.nodes() for scope in node.name.split("/")[:-1]}
        read = _variables_read(function)
        used = {name for name, layer in self._layers.items() if _has_weights_in(layer, read)}
        self._doubled = bool((used - scopes) & {_SUFFIX.sub("", scope) for scope in scopes})

    def layer_of(self, node: str) -> str | None:
        """Return the innermost layer whose scope holds a node, in the forward or the backward pass, or None."""
        for scope in reversed(node.split("/")[:-1]):
            bare = _SUFFIX.sub("", scope)
            for name in (bare, scope) if self._doubled else (scope, bare):
                if name in self._layers:
                    return name
        return None

    def blaming(self, fault: Fault, nodes: list[str]) -> Fault:
        """Return the fault with the layers of these nodes blamed, and marked if they are recurrent or BatchNorm."""
        named = tuple(dict.fromkeys(filter(None, map(self.layer_of, nodes))))
        recurrent = any(one.name in named for model in self._models for one in recurrent_layers(model))
        return replace(
            fault,
            layers=named,
            recurrent=recurrent and any("CudnnRNN" in op for op in self._graph.ops),
            in_batch_norm=any(
                isinstance(self._layers[name], keras.layers.BatchNormalization) for name in named
            ),
        )

    def between_layers(self, definition: Any) -> Iterator[tuple[str, Tap]]:
        """Yield a tap for each tensor of floats that a layer makes, and that something outside it reads."""
        nodes = {node.name: node for node in definition.node_def}
        owners = {name: (self.layer_of(name), is_backward(name)) for name in nodes}
        reads = [(source, owners[node.name]) for node in nodes.values() for source in node.input]
        reads += [(source, (None, False)) for source in definition.ret.values()]
        seen = set()
        for source, reader in reads:
            name, _, output = source.partition(":")
            if name not in nodes or owners[name][0] in (None, reader[0]) or source in seen:
                continue
            seen.add(source)
            if (dtype := _type_of(nodes[name], output)) in _FLOATS:
                yield source, Tap(name, dtype)

    def after_activations(self, definition: Any) -> Iterator[tuple[str, Tap]]:
        """Yield the taps between layers, without those after a layer that has weights and no activation,
        which could undo a fusion.
        """
        for source, tap in self.between_layers(definition):
            layer = self._layers[self.layer_of(tap.node) or ""]
            activation = getattr(layer, "activation", keras.activations.linear)
            if not layer.weights or activation is not keras.activations.linear:
                yield source, tap


def _type_of(node: Any, output: str) -> int:
    """Return the dtype, as TensorFlow's enum, of a node's named output, or 0 if it has no such output."""
    name, _, index = output.partition(":")
    for argument in op_def_registry.get(node.op).output_arg:
        if argument.name == name and argument.type_list_attr:
            return node.attr[argument.type_list_attr].list.type[int(index)]
        if argument.name == name:
            return argument.type or node.attr[argument.type_attr].type
    return 0
