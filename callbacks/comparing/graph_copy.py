"""A copy of a step's graph for one device. It draws fixed random numbers, and has no outside effects."""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from macml.callbacks.comparing import recurrent_reference
from macml.callbacks.comparing.step_graph import (
    CALLS,
    OUTPUT_ONLY,
    SEEDED,
    WRITES,
    StepGraph,
    Tap,
    Tapped,
    functions_of,
    is_random,
)

CPU = "/device:CPU:0"
_serial = itertools.count()


class GraphCopy:
    def __init__(self, graph: StepGraph, on_cpu: bool, tapped: Tapped, fed: bool, writes: bool) -> None:
        """With `fed`, its optimizers take the gradients that `call` is given, in place of the copy's own."""
        self._graph, self._on_cpu, self._tapped, self._fed, self._writes = graph, on_cpu, tapped, fed, writes
        # XLA has random generators of its own.
        self._keeps_xla = not (on_cpu or graph.draws)
        self._registered: list[str] = []
        weakref.finalize(self, _unregister, self._registered).atexit = False
        self._name, self.taps = self._rewritten(graph.definition, reachable=True)

    def call(self, inputs: list[tf.Tensor], gradients: Sequence[np.ndarray]) -> tuple[Any, Any]:
        """The graph's own outputs, and its taps."""
        count = len(self._graph.definition.signature.output_arg)
        fed = zip(self.taps, gradients or itertools.repeat(np.nan), strict=False) if self._fed else ()
        inputs = inputs + [tf.constant(gradient, tf.as_dtype(tap.dtype)) for tap, gradient in fed]
        made = context.context().call_function(self._name.encode(), inputs, count + len(self.taps)) or []
        return made[:count], made[count:]

    def _rewritten(self, original: Any, reachable: bool) -> tuple[str, list[Tap]]:
        """The name to call in its place, and the further outputs that it has. Only plain calls can pass those on."""
        definition = type(original)()
        definition.CopyFrom(original)
        reachable = reachable and "api_implements" not in original.attr
        taps: list[Tap] = []
        order = {node.name: index for index, node in enumerate(original.node_def)}
        found = [
            (order[tap.node], source, tap) for source, tap in (self._tapped(original) if reachable else ())
        ]
        nodes = list(definition.node_def)
        for index, node in enumerate(nodes):
            self._adapt(node, definition)
            for called in functions_of(node):
                passes_on = reachable and node.op in CALLS
                if called.name in self._graph.library:
                    called.name, inner = self._rewritten(self._graph.library[called.name], passes_on)
                    for tap in inner:
                        source = f"{node.name}:output:{len(node.attr['Tout'].list.type)}"
                        node.attr["Tout"].list.type.append(tap.dtype)
                        _drop_attributes(node, "_output_shapes")
                        found.append((index, source, Tap(f"{node.name}/{tap.node}", tap.dtype)))
        for index, source, tap in sorted(found, key=lambda item: item[0]):
            definition.signature.output_arg.add(name=f"tap_{len(taps)}", type=tap.dtype)
            definition.ret[f"tap_{len(taps)}"] = source
            if self._fed:
                _feed(definition, nodes[index], f"fed_{len(taps)}", tap.dtype)
            taps.append(tap)
        if not self._keeps_xla and "_XlaMustCompile" in definition.attr:
            _drop_attributes(definition, "_XlaMustCompile", "_noinline")
        if definition == original:
            return original.signature.name, taps
        return self._register(definition), taps

    def _register(self, definition: Any) -> str:
        definition.signature.name += f"_copy_{next(_serial)}"
        context.context().add_function_def(definition)
        self._registered.append(definition.signature.name)
        return definition.signature.name

    def _adapt(self, node: Any, definition: Any) -> None:
        if self._on_cpu and node.device and "CPU" not in node.device:
            node.device = CPU
        if not self._keeps_xla:
            _drop_attributes(node, "_XlaMustCompile")
        if OUTPUT_ONLY.match(node.op) or (not self._writes and WRITES.match(node.op)):
            _silence(node)
        elif is_random(node.op):
            node.device = CPU  # The GPU draws another series.
            _drop_attributes(node, "_class")
            if node.op == "RandomShuffle":  # Any order will do, so long as both devices get the same.
                node.op = "Identity"
                _drop_attributes(node, "seed", "seed2")
            elif node.op in SEEDED:
                _give_seed(node, definition)
        elif self._on_cpu and node.op in recurrent_reference.OPS:
            node.op = self._register(recurrent_reference.definition_for(node))
            node.ClearField("attr")


def _feed(definition: Any, node: Any, name: str, dtype: int) -> None:
    definition.signature.input_arg.add(name=name, type=dtype)
    if node.op in CALLS:
        node.input.insert(len(node.attr["Tin"].list.type), name)
        node.attr["Tin"].list.type.append(dtype)
    else:
        # Where it is given NaN, it keeps its own gradient.
        own = definition.node_def.add(name=f"{name}/own", op="IsNan", input=[name])
        used = definition.node_def.add(
            name=f"{name}/used", op="SelectV2", input=[f"{own.name}:y:0", node.input[0], name]
        )
        own.attr["T"].type = used.attr["T"].type = dtype
        node.input[0] = f"{used.name}:output:0"
    if "_input_shapes" in definition.attr:
        definition.attr["_input_shapes"].list.shape.add(unknown_rank=True)


def _silence(node: Any) -> None:
    node.op, node.input[:] = "NoOp", [name for name in node.input if name.startswith("^")]
    node.ClearField("attr")


def _give_seed(node: Any, definition: Any) -> None:
    seed = definition.node_def.add(name=f"{node.name}/fixed_seed", op="Const", device=CPU)
    seed.attr["dtype"].type = node.attr["Tseed"].type = tf.int64.as_datatype_enum
    seed.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([7, zlib.crc32(node.name.encode())], tf.int64))
    node.input.insert(2 if node.op == "Multinomial" else 1, f"{seed.name}:output:0")
    if "Tout" in node.attr:
        node.attr["dtype"].type = node.attr["Tout"].type
    _drop_attributes(node, "seed", "seed2", "Tout")
    node.op = SEEDED[node.op]


def _drop_attributes(holder: Any, *names: str) -> None:
    for name in names:
        if name in holder.attr:
            del holder.attr[name]


def _unregister(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)
