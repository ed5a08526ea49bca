"""The engine of a traced TensorFlow function, on the GPU or as the CPU's reference."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from macml.callbacks.comparing.graph_copy import CPU, GraphCopy
from macml.callbacks.comparing.step_graph import (
    StepGraph,
    Tapped,
    is_backward,
    marked_gradients,
    marked_weight,
)
from macml.callbacks.engine import CannotCompare, Engine, State, Trial, Value
from macml.callbacks.events import Fault, FaultKind

# Fixed seeds spare the global state.
_SEEDS = {"seed": 7919, "seed2": 104729, "dtype": tf.float32}
_DRAWS: dict[str, Callable[[int], tf.Tensor]] = {
    "StatelessRandomUniformV2": lambda turn: tf.random.stateless_uniform([64], seed=[7, turn]),
    "StatelessRandomNormalV2": lambda turn: tf.random.stateless_normal([64], seed=[7, turn]),
    "RandomUniform": lambda _: tf.raw_ops.RandomUniform(shape=[64], **_SEEDS),
    "RandomStandardNormal": lambda _: tf.raw_ops.RandomStandardNormal(shape=[64], **_SEEDS),
}


def engine_of(function: Any) -> GraphEngine:
    """It lives as long as the concrete function does."""
    if "macml_engine" not in vars(function):
        function.macml_engine = GraphEngine(function)
    return function.macml_engine


class GraphEngine:
    """A batch is the function's arguments, or those and all that it captures."""

    def __init__(
        self, function: Any, name: str = "gpu", taps: Tapped | None = None, writes: bool = True
    ) -> None:
        """With `taps`, a trial gives out those tensors and nothing else. Without `writes`, it updates nothing."""
        self.function, self.name, self._taps, self._writes = function, name, taps, writes
        self.variables = {id(variable.handle): variable for variable in function.variables}
        self.family: Hashable = function.graph.name, *self.variables

    @functools.cached_property
    def graph(self) -> StepGraph:
        return StepGraph(self.function)

    @functools.cached_property
    def epsilon(self) -> float:
        return self.graph.epsilon

    @functools.cached_property
    def _copy(self) -> GraphCopy:
        if (obstacle := self.graph.obstacle) is not None:
            raise CannotCompare(obstacle)
        marks = marked_gradients if self.graph.has_reachable_marks else lambda definition: ()
        is_cpu = self.name == "cpu"
        return GraphCopy(self.graph, is_cpu, self._taps or marks, is_cpu and not self._taps, self._writes)

    @functools.cached_property
    def _on_the_cpu(self) -> GraphEngine:
        return GraphEngine(self.function, "cpu", self._taps)

    def reference(self, batch: Any) -> GraphEngine:
        return self._on_the_cpu

    def step(self, batch: Any) -> Any:
        return self.function(*batch)

    def read(self, batch: Any) -> State:
        handles = (tensor for tensor in self._inputs(batch) if _variable_type(tensor) is not None)
        return {id(handle): value_of(handle, self.variables.get(id(handle))) for handle in handles}

    def trial(self, batch: Any, state: State, gradients: Sequence[np.ndarray] = ()) -> Trial:
        outputs, taps, handles, _ = self._run(batch, state, gradients)
        tapped, nodes = list(map(np.asarray, taps)), [tap.node for tap in self._copy.taps]
        if self._taps is not None:
            names = [f"#{index}" for index, node in enumerate(nodes) if is_backward(node)]
            forward = [np.zeros(0) if f"#{index}" in names else one for index, one in enumerate(tapped)]
            return Trial(forward, [tapped[int(name[1:])] for name in names], {}, names)
        after = {key: value_of(handle, dtype=state[key].array.dtype).array for key, handle in handles.items()}
        return Trial(
            outputs, tapped, after, [f"of {marked_weight(node)}#{i}" for i, node in enumerate(nodes)]
        )

    def rehearse(self, batch: Any) -> float:
        return self._run(batch, self.read(batch), ())[-1]

    def _inputs(self, batch: Any) -> list[tf.Tensor]:
        given = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(batch) if leaf is not None]
        return given if len(given) == len(self.function.inputs) else [*given, *self.function.captured_inputs]

    def _run(self, batch: Any, state: State, gradients: Sequence[np.ndarray]) -> tuple[Any, Any, Any, float]:
        """The outputs, the taps, the handles of the state's copies, and the seconds of the call alone."""
        copy, inputs, handles = self._copy, self._inputs(batch), {}
        for tensor in inputs:
            if _variable_type(tensor) is not None:
                with tf.device(CPU if self.name == "cpu" else tensor.device):
                    handles[id(tensor)] = _new_variable((state.get(id(tensor)) or value_of(tensor)).array)
        with tf.device(CPU) if self.name == "cpu" else contextlib.nullcontext():
            given, began = [handles.get(id(tensor), tensor) for tensor in inputs], time.monotonic()
            outputs, taps = copy.call(given, gradients)
            arrays = [
                np.asarray(one) for one in outputs if one.dtype not in (tf.resource, tf.variant, tf.string)
            ]
        return (
            arrays,
            taps,
            {key: handles[key] for key in handles.keys() & state.keys()},
            time.monotonic() - began,
        )

    def diagnose(self, fault: Fault | None, differing: Callable[[Engine], list[int]]) -> Fault | None:
        # Trials draw on the CPU, so the GPU's own draws are tried apart.
        stuck = {op for op in _DRAWS if op in self.graph.ops and np.array_equal(*map(_DRAWS[op], (0, 1)))}
        nodes = (
            [node.name for node in self.graph.nodes() if node.op in stuck and "CPU" not in node.device]
            if stuck
            else []
        )
        if fault is None and not nodes:
            return None
        from macml.callbacks.comparing.layer_scopes import LayerScopes  # It imports Keras.

        scopes = LayerScopes(self.function)
        if fault is None:
            fault = Fault(FaultKind.WRONG_RESULT, "the GPU's random ops give the same numbers at every call")
            return scopes.blaming(fault, nodes)
        with contextlib.suppress(Exception):  # The mismatch stands, even if no layer can be named.
            # Giving out a value before its activation undoes a fusion, so the second try leaves those values alone.
            for taps in (scopes.between_layers, scopes.after_activations):
                if wrong := differing(engine := GraphEngine(self.function, taps=taps)):
                    node = engine._copy.taps[wrong[0]].node
                    evidence = f"{fault.evidence}, starting in layer {scopes.layer_of(node)}"
                    return scopes.blaming(replace(fault, evidence=evidence, in_update=False), [node])
        return fault


def value_of(handle: tf.Tensor, variable: Any = None, dtype: Any = None) -> Value:
    dtype = _variable_type(handle) if dtype is None else tf.as_dtype(dtype)
    with tf.device(handle.device):
        array = np.asarray(
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy(), dtype.as_numpy_dtype
        )
    return (
        Value(array)
        if variable is None
        else Value(array, variable.name.partition(":")[0], variable.trainable)
    )


def _variable_type(tensor: tf.Tensor) -> Any:
    """None unless it is a variable's handle. A lookup table's, for one, is only read."""
    kinds = get_eager_safe_handle_data(tensor).shape_and_type if tensor.dtype == tf.resource else []
    return tf.as_dtype(kinds[0].dtype) if len(kinds) == 1 else None


def _new_variable(array: np.ndarray) -> tf.Tensor:
    value = tf.constant(array)
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
