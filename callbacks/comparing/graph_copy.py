"""A copy of a step's graph for one device. It draws fixed random numbers, and has no outside effects."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation, context, execute

from macml.callbacks.comparing import recurrent_reference
from macml.callbacks.comparing.python_calls import StandIn
from macml.callbacks.comparing.step_graph import (
    CALLS,
    CPU,
    LOOPS,
    OUTPUT_ONLY,
    PYTHON,
    SEEDED,
    WRITES,
    StepGraph,
    Tap,
    Tapped,
    functions_of,
    is_random,
    marked_gradients,
    marked_weight,
)
from macml.callbacks.engine import CannotCompare

_DEADLINE_SECONDS = 300.0
_serial = itertools.count()


class Made(NamedTuple):
    """What one call of a graph's copy gave."""

    outputs: list[Any]
    """The graph's own, and then what it has handed to Python."""
    taps: list[Any]
    nodes: list[str]
    """Where each tap is from."""


class GraphCopy:
    """A rewritten copy of a step's graph, which can be run for a check without changing anything outside it."""

    def __init__(
        self,
        graph: StepGraph,
        on_cpu: bool,
        tapped: Tapped | None,
        writes: bool,
        cpu_ops: Collection[str] = (),
    ) -> None:
        """Rewrite and register the copy. On the GPU, the kinds of op in `cpu_ops` still run on the CPU.

        Unless told otherwise it taps the gradients, and on the CPU its optimizers take those that `call`
        gets.
        """
        self._graph = graph
        self._on_cpu = on_cpu
        self._writes = writes
        self._cpu_ops = cpu_ops
        # A loop or a branch can pass no further tensors on, so gradients leave it through Python.
        self._taps_in_python = tapped is None and graph.has_nested_marks
        self._tapped: Tapped = tapped or ((lambda _: ()) if self._taps_in_python else marked_gradients)
        self._fed = on_cpu and tapped is None
        # XLA has random generators of its own, and calls no Python.
        self._keeps_xla = not (on_cpu or graph.draws or self._taps_in_python)
        self._marks: list[tuple[str, StandIn]] = []
        self._python: list[tuple[bytes, StandIn]] = []
        self._seeds: list[tuple[int, StandIn]] = []
        self._draws = itertools.count()
        self._registered: list[str] = []
        weakref.finalize(self, _unregister, self._registered).atexit = False
        self._name, self.taps = self._rewritten(graph.definition, reachable=True)

    def call(self, inputs: list[Any], gradients: Sequence[Any], answers: Mapping[bytes, list[Any]]) -> Made:
        """Run the copy on these inputs, and return its outputs and tapped tensors.

        `gradients` replace the CPU's own. `answers` are those of the user's Python functions, by their
        tokens.
        """
        for token, stand_in in self._python:
            stand_in.begin(lambda turn, given, token=token: answers[token])  # type: ignore[misc]
        for key, stand_in in self._seeds:
            stand_in.begin(lambda turn, given, key=key: [np.array([turn, key])])  # type: ignore[misc]
        for index, (_, stand_in) in enumerate(self._marks):
            stand_in.begin(
                functools.partial(_fed_gradient, gradients[index :: len(self._marks)] if self._fed else ())
            )
        count = len(self._graph.definition.signature.output_arg)
        fed = zip(self.taps, gradients or itertools.repeat(np.nan), strict=False) if self._fed else ()
        inputs = inputs + [tf.constant(gradient, tf.as_dtype(tap.dtype)) for tap, gradient in fed]
        made = self._execute(inputs, count + len(self.taps)) or []
        outputs = made[:count] + [
            one for _, stand_in in self._python for turn in stand_in.turns for one in turn
        ]
        if not self._marks:
            return Made(outputs, made[count:], [tap.node for tap in self.taps])
        # Turn by turn. A branch that was not taken leaves an empty gradient.
        turns = itertools.zip_longest(
            *(stand_in.turns for _, stand_in in self._marks), fillvalue=[np.zeros(0)]
        )
        taps = [given[0] for turn in turns for given in turn]
        return Made(outputs, taps, [node for node, _ in self._marks] * (len(taps) // len(self._marks)))

    def _execute(self, inputs: list[Any], count: int) -> Any:
        """Run the registered copy and return its `count` outputs.

        One with a loop is cancelled after a deadline, with CannotCompare.
        """
        name = self._name.encode()
        now = context.context()
        if self._graph.ops.isdisjoint(LOOPS):
            return now.call_function(name, inputs, count)
        attributes = tuple(itertools.chain(*now.function_call_options.as_attrs().items()))
        manager = cancellation.CancellationManager()
        timer = threading.Timer(_DEADLINE_SECONDS, manager.start_cancel)
        timer.daemon = True
        timer.start()
        try:
            return execute.execute_with_cancellation(name, count, inputs, attributes, now, manager)
        except tf.errors.CancelledError:
            raise CannotCompare(f"a loop in its copy has not ended in {_DEADLINE_SECONDS:.0f} s") from None
        finally:
            timer.cancel()

    def _rewritten(self, original: Any, reachable: bool) -> tuple[str, list[Tap]]:
        """Rewrite a function and those that it calls, and return the name to call in its place with the
        tapped outputs that it gained.

        Only plain calls can pass those outputs on.
        """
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
            self._adapt(node, definition, reachable)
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
        """Register a function's definition with TensorFlow under a new name, and return that name."""
        definition.signature.name += f"_copy_{next(_serial)}"
        context.context().add_function_def(definition)
        self._registered.append(definition.signature.name)
        return definition.signature.name

    def _adapt(self, node: Any, definition: Any, runs_once: bool) -> None:
        """Rewrite one node in place for the copy: move it to the CPU, silence its effects, fix its random
        draws or replace its Python.
        """
        if node.op in self._cpu_ops or (self._on_cpu and node.device and "CPU" not in node.device):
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
                self._give_seed(node, definition, runs_once)
        elif node.op in LOOPS and self._graph.draws:
            node.attr["parallel_iterations"].i = 1  # So that the turns draw in order.
        elif node.op in PYTHON:
            token = node.attr["token"].s
            self._python.append(
                (token, StandIn(node, node.attr["Tin"].list.type, node.attr["Tout"].list.type))
            )
        elif self._taps_in_python and marked_weight(node.name):
            self._marks.append((node.name, StandIn(node, [node.attr["T"].type], [node.attr["T"].type])))
        elif self._on_cpu and node.op in recurrent_reference.OPS:
            node.op = self._register(recurrent_reference.definition_for(node))
            node.ClearField("attr")

    def _give_seed(self, node: Any, definition: Any, runs_once: bool) -> None:
        """Replace a stateful random op with its stateless form, and feed it a fixed seed."""
        seed = definition.node_def.add(name=f"{node.name}/fixed_seed", op="Const", device=CPU)
        key = next(self._draws)
        int64 = tf.int64.as_datatype_enum
        seed.attr["dtype"].type = node.attr["Tseed"].type = int64
        seed.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([7, key], tf.int64))
        if not runs_once:  # A loop that draws until it is content needs other numbers at each turn.
            self._seeds.append((key, StandIn(seed, [], [int64])))
        node.input.insert(2 if node.op == "Multinomial" else 1, f"{seed.name}:output:0")
        if "Tout" in node.attr:
            node.attr["dtype"].type = node.attr["Tout"].type
        _drop_attributes(node, "seed", "seed2", "Tout")
        node.op = SEEDED[node.op]


def _fed_gradient(gradients: Sequence[np.ndarray], turn: int, own: list[np.ndarray]) -> list[np.ndarray]:
    """Return the given gradient for this turn of a loop in place of the graph's `own`, which stays where that
    is NaN or missing.
    """
    is_given = turn < len(gradients) and gradients[turn].shape == own[0].shape
    return [np.where(np.isnan(gradients[turn]), own[0], gradients[turn])] if is_given else own


def _feed(definition: Any, node: Any, name: str, dtype: int) -> None:
    """Add an input to a function's definition, and make `node` use it in place of its own gradient or pass it
    on to its call.
    """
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
    """Turn a node into a NoOp that keeps only its control inputs."""
    node.op = "NoOp"
    node.input[:] = [name for name in node.input if name.startswith("^")]
    node.ClearField("attr")


def _drop_attributes(holder: Any, *names: str) -> None:
    """Delete these attributes from a node or a function's definition, where it has them."""
    for name in names:
        if name in holder.attr:
            del holder.attr[name]


def _unregister(names: list[str]) -> None:
    """Remove the functions of these names from TensorFlow's context."""
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)
