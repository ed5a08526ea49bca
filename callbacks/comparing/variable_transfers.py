"""Reads or creates many variables in one call.

An eager copy between the host and a device waits for the device before the next can begin. Inside one graph, all the
copies are under way together. The graphs here only move data, so they are written as plain definitions, which costs
far less than tracing them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context, execute

from macml.callbacks.comparing.step_graph import CPU

# A single op has so few variables, and meets so many shapes that a graph for each would take longer than it saves.
_MOST_ONE_BY_ONE = 3
_MOST_GRAPHS = 64
_serial = itertools.count()


def read_variables(handles: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
    """Return the values of the variables behind these handles."""
    places = tuple((handle.device, dtype) for handle, dtype in zip(handles, dtypes, strict=True))
    return _graph_that_reads(places).call(handles) if handles else []


def create_variables(arrays: Sequence[np.ndarray], devices: Sequence[str]) -> list[tf.Tensor]:
    """Return the handles of new variables that hold these arrays, each on its device. They go with their handles."""
    with tf.device(CPU):
        values = [tf.constant(array) for array in arrays]
    pairs = list(zip(values, devices, strict=True))
    if len(values) > _MOST_ONE_BY_ONE:
        places = tuple((device, value.dtype, value._shape_tuple()) for value, device in pairs)
        return _graph_that_creates(places).call(values)
    handles = []
    for value, device in pairs:
        with tf.device(device):
            handle = tf.raw_ops.VarHandleOp(
                dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
            )
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        handles.append(handle)
    return handles


class _TransferGraph:
    """A function with one output for each input, which TensorFlow knows for as long as this object lives."""

    def __init__(self, definition: Any) -> None:
        definition.signature.name = self._name = f"macml_transfer_{next(_serial)}"
        definition.signature.is_stateful = True
        context.context().add_function_def(definition)
        weakref.finalize(self, context.remove_function, self._name).atexit = False
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        self._attributes = ("executor_type", "", "config_proto", config.SerializeToString())

    def call(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Run the function and return its outputs."""
        return execute.quick_execute(
            self._name.encode(), len(inputs), list(inputs), self._attributes, context.context()
        )


@functools.lru_cache(_MOST_GRAPHS)
def _graph_that_reads(places: tuple[tuple[str, tf.DType], ...]) -> _TransferGraph:
    """Return a graph from the handles of variables with these devices and dtypes to their values on the host."""
    definition = function_pb2.FunctionDef()
    for at, (device, dtype) in enumerate(places):
        definition.signature.input_arg.add(name=f"handle_{at}", type=tf.resource.as_datatype_enum)
        read = definition.node_def.add(
            name=f"read_{at}", op="ReadVariableOp", input=[f"handle_{at}"], device=device
        )
        copy = definition.node_def.add(
            name=f"copy_{at}", op="Identity", input=[f"{read.name}:value:0"], device=CPU
        )
        read.attr["dtype"].type = copy.attr["T"].type = dtype.as_datatype_enum
        definition.signature.output_arg.add(name=f"value_{at}", type=dtype.as_datatype_enum)
        definition.ret[f"value_{at}"] = f"{copy.name}:output:0"
    return _TransferGraph(definition)


@functools.lru_cache(_MOST_GRAPHS)
def _graph_that_creates(places: tuple[tuple[str, tf.DType, tuple[int, ...]], ...]) -> _TransferGraph:
    """Return a graph from values of these dtypes and shapes to new variables that hold them on these devices."""
    definition = function_pb2.FunctionDef()
    for at, (device, dtype, shape) in enumerate(places):
        definition.signature.input_arg.add(name=f"value_{at}", type=dtype.as_datatype_enum)
        variable = definition.node_def.add(name=f"variable_{at}", op="VarHandleOp", device=device)
        variable.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        variable.attr["shared_name"].s = context.anonymous_name().encode()
        handle = f"{variable.name}:resource:0"
        assign = definition.node_def.add(
            name=f"assign_{at}", op="AssignVariableOp", input=[handle, f"value_{at}"], device=device
        )
        variable.attr["dtype"].type = assign.attr["dtype"].type = dtype.as_datatype_enum
        definition.signature.output_arg.add(name=f"handle_{at}", type=tf.resource.as_datatype_enum)
        definition.ret[f"handle_{at}"] = handle
        definition.signature.control_output.append(assign.name)
        definition.control_ret[assign.name] = assign.name
    return _TransferGraph(definition)
