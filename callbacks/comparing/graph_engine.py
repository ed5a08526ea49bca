"""The engine of a traced TensorFlow function, on the GPU or as the CPU's reference."""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_only_resource_input_indices_graph

from macml.callbacks.comparing.graph_copy import GraphCopy, Made
from macml.callbacks.comparing.python_calls import latest_answer
from macml.callbacks.comparing.step_graph import (
    CPU,
    PYTHON,
    StepGraph,
    Tapped,
    is_backward,
    marked_weight,
)
from macml.callbacks.comparing.values import (
    as_arrays,
    copies_of,
    state_of,
    values_after,
    values_of,
    variable_type,
)
from macml.callbacks.comparing.wrong_ops import find_wrong_ops, movable_ops
from macml.callbacks.engine import CannotCompare, Engine, State, TrialResult, Value
from macml.callbacks.events import Fault, FaultKind

STUCK = Fault(FaultKind.WRONG_RESULT, "the GPU's random ops give the same numbers at every call")
# Fixed seeds spare the global state.
_SEEDS = {"seed": 7919, "seed2": 104729, "dtype": tf.float32}
_DRAWS: dict[str, Callable[[int], tf.Tensor]] = {
    "StatelessRandomUniformV2": lambda turn: tf.random.stateless_uniform([64], seed=[7, turn]),
    "StatelessRandomNormalV2": lambda turn: tf.random.stateless_normal([64], seed=[7, turn]),
    "StatelessTruncatedNormalV2": lambda turn: tf.random.stateless_truncated_normal([64], seed=[7, turn]),
    "TruncatedNormal": lambda _: tf.raw_ops.TruncatedNormal(shape=[64], **_SEEDS),
    "RandomUniform": lambda _: tf.raw_ops.RandomUniform(shape=[64], **_SEEDS),
    "RandomStandardNormal": lambda _: tf.raw_ops.RandomStandardNormal(shape=[64], **_SEEDS),
}


def engine_of(function: Any) -> GraphEngine:
    """Return the GPU engine of a concrete function, which is made once and lives as long as the function does."""
    if "macml_engine" not in vars(function):
        function.macml_engine = GraphEngine(function)
    return function.macml_engine


class GraphEngine:
    """The engine of a traced function. A batch is the function's arguments, or those and all that it captures."""

    def __init__(
        self,
        function: Any,
        name: str = "gpu",
        taps: Tapped | None = None,
        writes: bool = True,
        cpu_ops: Collection[str] = (),
    ) -> None:
        """Wrap a concrete function for the device `name`.

        With `taps`, a trial gives out those tensors and nothing else. Without `writes`, it updates nothing.
        It runs the kinds of op in `cpu_ops` on the CPU.
        """
        self.function = function
        self.name = name
        self._taps = taps
        self._writes = writes
        self._cpu_ops = cpu_ops
        self.variables = {id(variable.handle): variable for variable in function.variables}
        self.has_weights = any(variable.trainable for variable in function.variables)
        self.arguments = len(function.inputs) - len(function.captured_inputs)
        self._unchanged: weakref.WeakKeyDictionary[Value, tf.Tensor] = weakref.WeakKeyDictionary()

    def __str__(self) -> str:
        """Return the name of the function's graph."""
        return self.function.graph.name

    @functools.cached_property
    def written(self) -> list[int]:
        """Return the places, among the function's inputs, of the variables that it may change."""
        only_read = set(get_read_only_resource_input_indices_graph(self.function.graph))
        return [
            at
            for at, one in enumerate(self.function.inputs)
            if one.dtype == tf.resource and at not in only_read
        ]

    @functools.cached_property
    def _python(self) -> list[Any]:
        """Return the graph's nodes that call Python."""
        return [node for node in self.graph.nodes() if node.op in PYTHON]

    @functools.cached_property
    def graph(self) -> StepGraph:
        """Return the function's graph as plain definitions."""
        return StepGraph(self.function)

    @functools.cached_property
    def epsilon(self) -> float:
        """Return the precision of the coarsest type that the graph computes in, or 0 for float32."""
        return self.graph.epsilon

    @functools.cached_property
    def _copy(self) -> GraphCopy:
        """Return the copy of the graph that trials run, or raise CannotCompare if the graph must not be run twice."""
        if (obstacle := self.graph.obstacle) is not None:
            raise CannotCompare(obstacle)
        return GraphCopy(self.graph, self.name == "cpu", self._taps, self._writes, self._cpu_ops)

    @functools.cached_property
    def _on_the_cpu(self) -> GraphEngine:
        """Return the engine of the same function on the CPU, which is made once."""
        return GraphEngine(self.function, "cpu", self._taps)

    def reference(self, batch: Any) -> GraphEngine:
        """Return the engine of the same function on the CPU."""
        return self._on_the_cpu

    def step(self, batch: Any) -> Any:
        """Call the real function on a batch, and return its outputs."""
        return self.function(*batch)

    def read(self, batch: Any) -> State:
        """Return a copy of the variables that a step reads, and of the latest answers of its Python calls."""
        state = state_of(self._inputs(batch), self.variables, self.arguments)
        for node in self._python:
            state |= {
                hash((node.attr["token"].s, at)): Value(one) for at, one in enumerate(latest_answer(node))
            }
        return state

    def trial(self, batch: Any, state: State, gradients: Sequence[np.ndarray] = ()) -> TrialResult:
        """Run the graph's copy from `state`, and return its outputs, gradients and new state, or only its
        tapped tensors.
        """
        made, handles, _ = self._run(batch, state, gradients)
        taps = list(map(np.asarray, made.taps))
        if self._taps is not None:
            names = [f"#{index}" for index, node in enumerate(made.nodes) if is_backward(node)]
            forward = [np.zeros(0) if f"#{index}" in names else one for index, one in enumerate(taps)]
            return TrialResult(forward, [taps[int(name[1:])] for name in names], {}, names)
        names = [f"of {marked_weight(node)}#{index}" for index, node in enumerate(made.nodes)]
        return TrialResult(made.outputs, taps, values_after(handles, state), names)

    def rehearse(self, batch: Any) -> float:
        """Run the graph's copy on a copy of the current state, and return the seconds that it took."""
        return self._run(batch, self.read(batch), ())[-1]

    def _inputs(self, batch: Any) -> list[tf.Tensor]:
        """Return a batch as the function's flat input tensors, followed by those that it captures."""
        given = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(batch) if leaf is not None]
        return given if len(given) == len(self.function.inputs) else [*given, *self.function.captured_inputs]

    def _run(self, batch: Any, state: State, gradients: Sequence[np.ndarray]) -> tuple[Made, Any, float]:
        """Run the graph's copy on copies of the variables, and return what it made, the handles that it wrote
        and the seconds of the call alone.
        """
        copy = self._copy
        given, handles = self._stand_ins(self._inputs(batch), state)
        answers = {
            token: [state[hash((token, at))].array for at in range(count)]
            for token, count in (
                (node.attr["token"].s, len(node.attr["Tout"].list.type)) for node in self._python
            )
        }
        with tf.device(CPU) if self.name == "cpu" else contextlib.nullcontext():
            began = time.monotonic()
            made = copy.call(given, gradients, answers)
            made = made._replace(outputs=as_arrays(made.outputs))
        return made, handles, time.monotonic() - began

    def _stand_ins(
        self, inputs: list[tf.Tensor], state: State
    ) -> tuple[list[tf.Tensor], dict[int, tf.Tensor]]:
        """Return the inputs with copies in the place of all that `state` holds, and the copies that a step writes.

        A variable that `state` lacks is copied as it is now.
        """
        lacking = [one for one in inputs if id(one) not in state and variable_type(one)]
        state = {**values_of(lacking, {}), **state}
        written = copies_of([inputs[at] for at in self.written if id(inputs[at]) in state], state, self.name)
        only_read = [one for one in inputs if id(one) in state and id(one) not in written]
        # Many trials may start from one state.
        new = [one for one in only_read if state[id(one)] not in self._unchanged]
        self._unchanged.update({state[key]: copy for key, copy in copies_of(new, state, self.name).items()})
        copies = written | {id(one): self._unchanged[state[id(one)]] for one in only_read}
        return [copies.get(id(one), one) for one in inputs], written

    def diagnose(self, fault: Fault | None, differing: Callable[[Engine], list[int]]) -> Fault | None:
        """Name a fault's first wrong layer and every kind of op that is wrong.

        With no fault, return one if the GPU's random ops are stuck.
        """
        # Trials draw on the CPU, so the GPU's own draws are tried apart.
        stuck = stuck_among(self.graph.ops)
        nodes = (
            [node.name for node in self.graph.nodes() if node.op in stuck and "CPU" not in node.device]
            if stuck
            else []
        )
        if fault is None and not nodes:
            return None
        if not self.variables:  # Then it runs no model.
            return STUCK if fault is None else self._with_wrong_ops(fault, differing)
        from macml.callbacks.comparing.layer_scopes import LayerScopes  # It imports Keras.

        scopes = LayerScopes(self.function)
        if fault is None:
            return scopes.blaming(STUCK, nodes)
        with contextlib.suppress(Exception):  # The mismatch stands, even if no layer can be named.
            # Giving out a value before its activation undoes a fusion, so the second try leaves those values alone.
            for taps in (scopes.between_layers, scopes.after_activations):
                if wrong := differing(engine := GraphEngine(self.function, taps=taps)):
                    node = engine._copy.taps[wrong[0]].node
                    evidence = f"{fault.evidence}, starting in layer {scopes.layer_of(node)}"
                    fault = scopes.blaming(replace(fault, evidence=evidence, in_update=False), [node])
                    break
        suspects = [node for node in self.graph.nodes() if scopes.layer_of(node.name) in fault.layers]
        return self._with_wrong_ops(fault, differing, suspects)

    def _with_wrong_ops(
        self, fault: Fault, differing: Callable[[Engine], list[int]], suspects: Iterable[Any] = ()
    ) -> Fault:
        """Return the fault with the kinds of op added whose move to the CPU cures it, if there are a few such."""
        if fault.in_update or fault.recurrent:  # These have remedies of their own.
            return fault

        def agrees_with(cpu_ops: Collection[str]) -> bool:
            """Return whether the step is right once these kinds of op run on the CPU."""
            moved = GraphEngine(self.function, cpu_ops=cpu_ops)
            moved._on_the_cpu = self._on_the_cpu
            return not differing(moved)

        try:
            ops = find_wrong_ops(movable_ops(suspects), movable_ops(self.graph.nodes()), agrees_with)
        except Exception:  # The mismatch stands, even if no op can be named.
            return fault
        if not ops:
            return fault
        cure = f"; it is right with {' and '.join(ops)} on the CPU"
        return replace(fault, evidence=fault.evidence + cure, wrong_ops=ops)


def stuck_among(ops: Iterable[str]) -> set[str]:
    """Return those of these random ops that give the same numbers twice on the GPU, as Metal's have been seen to."""
    return {op for op in ops if op in _DRAWS and np.array_equal(*map(_DRAWS[op], (0, 1)))}
