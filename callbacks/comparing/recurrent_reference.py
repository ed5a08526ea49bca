"""The `CudnnRNN` ops of Keras's LSTM and GRU, which have no CPU kernel, spelt out in plain ops.

The layout of `params` and the equations are those of cuDNN's documentation, for one layer in one direction.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from macml.callbacks.engine import CannotCompare

OPS = ("CudnnRNN", "CudnnRNNV3", "CudnnRNNBackprop", "CudnnRNNBackpropV3")
_GATES = {"lstm": 4, "gru": 3}
_SOURCES = ("input", "input_h", "input_c", "params")


def definition_for(node: Any) -> Any:
    """Return the definition of a function in plain ops that can replace a `CudnnRNN` node, with the same
    inputs and outputs.
    """
    settings = {name: node.attr[name] for name in node.attr}
    cell = settings["rnn_mode"].s.decode() if "rnn_mode" in settings else "lstm"
    if cell not in _GATES or ("direction" in settings and settings["direction"].s != b"unidirectional"):
        raise CannotCompare(f"the CPU has no kernel for this kind of {node.op}")
    time_major = settings["time_major"].b if "time_major" in settings else True
    shared = traced(node.op, cell, time_major, tf.as_dtype(settings["T"].type)).function_def
    definition = type(shared)()
    definition.CopyFrom(shared)
    sources = [definition.ret[output.name] for output in definition.signature.output_arg]
    definition.ClearField("ret")
    outputs = zip(
        definition.signature.output_arg, op_def_registry.get(node.op).output_arg, sources, strict=True
    )
    for output, wanted, source in outputs:
        output.name = wanted.name
        definition.ret[wanted.name] = source
    return definition


@functools.cache
def traced(op: str, cell: str, time_major: bool, dtype: tf.DType) -> Any:
    """Return a concrete function that computes a `CudnnRNN` op, or its gradient, in plain ops."""
    signature = op_def_registry.get(op)
    names = [argument.name for argument in signature.input_arg]

    def recurrent_reference(*tensors: tf.Tensor) -> list[tf.Tensor]:
        """Compute the recurrent op's outputs from its inputs or, for a backward op, its gradients."""
        given = dict(zip(names, tensors, strict=True))
        sources = [given[name] for name in _SOURCES]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = _forward(cell, time_major, given.get("sequence_lengths"), sources)
        if "Backprop" not in op:
            return [*results, *(tf.zeros([0], one.type or dtype) for one in signature.output_arg[3:])]
        names_back = ("output_backprop", "output_h_backprop", "output_c_backprop")[
            : 3 if cell == "lstm" else 2
        ]
        back = [given[name] for name in names_back]
        gradients = tape.gradient(results[: len(back)], sources, back)
        return [tf.zeros_like(s) if g is None else g for s, g in zip(sources, gradients, strict=True)]

    specs = [tf.TensorSpec(None, argument.type or dtype) for argument in signature.input_arg]
    function = tf.function(recurrent_reference, autograph=False).get_concrete_function(*specs)
    function.add_to_graph()
    return function


def _forward(cell: str, time_major: bool, lengths: Any, sources: list[tf.Tensor]) -> list[tf.Tensor]:
    """Run an LSTM or a GRU over a sequence from cuDNN's packed weights, and return its outputs and last states."""
    x, first_h, first_c, params = sources
    x = tf.ensure_shape(x, [None] * 3)
    x = x if time_major else tf.transpose(x, [1, 0, 2])
    steps, rows, width = tf.unstack(tf.shape(x))
    units = tf.shape(first_h)[-1]
    gates = _GATES[cell]
    kernel, recurrent, bias = tf.split(params, tf.stack([width, units, 2]) * gates * units, num=3)
    kernel = tf.reshape(kernel, [-1, width])
    recurrent = tf.reshape(recurrent, [-1, units])
    input_bias, recurrent_bias = tf.unstack(tf.reshape(bias, [2, -1]))
    from_input = tf.matmul(x, kernel, transpose_b=True) + input_bias
    lengths = tf.fill([rows], steps) if lengths is None else tf.reshape(lengths, [rows])

    def step(state: Any, now: Any) -> Any:
        """Advance the cell by one time step, and leave the state of each row that has ended unchanged."""
        (_, h, c) = state
        (index, given) = now
        from_state = tf.matmul(h, recurrent, transpose_b=True) + recurrent_bias
        if cell == "lstm":
            i, f, g, o = tf.split(given + from_state, 4, 1)
            new_c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            new_h = tf.sigmoid(o) * tf.tanh(new_c)
        else:
            (r, z, n) = tf.split(given, 3, 1)
            (state_r, state_z, state_n) = tf.split(from_state, 3, 1)
            if not tf.sysconfig.get_build_info().get("is_cuda_build"):
                # Keras swaps these two gates into cuDNN's order only for CUDA. Metal gets them as they are.
                r, z, state_r, state_z = z, r, state_z, state_r
            keep = tf.sigmoid(z + state_z)
            new_h = keep * h + (1 - keep) * tf.tanh(n + tf.sigmoid(r + state_r) * state_n)
            new_c = c
        live = (index < lengths)[:, None]
        return tf.where(live, new_h, tf.zeros_like(h)), tf.where(live, new_h, h), tf.where(live, new_c, c)

    h = tf.reshape(first_h, [rows, units])
    c = tf.reshape(first_c, [rows, units]) if cell == "lstm" else h
    outputs, every_h, every_c = tf.scan(step, (tf.range(steps), from_input), (h, h, c))
    last_c = tf.reshape(every_c[-1], tf.shape(first_h)) if cell == "lstm" else tf.zeros([0], x.dtype)
    outputs = outputs if time_major else tf.transpose(outputs, [1, 0, 2])
    return [outputs, tf.reshape(every_h[-1], tf.shape(first_h)), last_c]
