"""The engine of one eager op. Errors do not compound in it, so a wrong one is known by its own name."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute, record

from macml.callbacks.comparing import recurrent_reference
from macml.callbacks.comparing.step_graph import CPU, WRITES
from macml.callbacks.comparing.values import as_arrays, copies_of, state_of, values_after
from macml.callbacks.engine import State, TrialResult
from macml.callbacks.events import Fault

_EPSILON = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}
# The further outputs of these are scratch space, which each device fills in its own way.
_MEANINGFUL_OUTPUTS = {"FusedBatchNormV3": 3, "FusedBatchNormGradV3": 3, "CudnnRNN": 3, "CudnnRNNV3": 3}


class OpEngine:
    """The engine of one eager op. A batch is the op's inputs."""

    def __init__(
        self, op: str, attributes: Sequence[Any], count: int, inputs: Any, name: str = "gpu"
    ) -> None:
        """Wrap an op for the device `name`.

        `attributes` are names and values in turn, and `count` is that of its outputs.
        """
        self.name = name
        self._op = op
        self._count = count
        given = tuple(attributes or ())
        # None stands for a default, which only TensorFlow's fast path fills in.
        self._settings = {
            key: value for key, value in zip(given[::2], given[1::2], strict=True) if value is not None
        }
        self._attributes = tuple(itertools.chain(*self._settings.items()))
        self.epsilon = max((_EPSILON.get(one.dtype, 0.0) for one in inputs), default=0.0)

    def reference(self, batch: Any) -> OpEngine:
        """Return the engine of the same op on the CPU."""
        return OpEngine(self._op, self._attributes, self._count, batch, "cpu")

    def step(self, batch: Any) -> Any:
        """Execute the op on these inputs and return its outputs.

        On the CPU, a cuDNN recurrent op is spelt out in plain ops.
        """
        with tf.device(CPU) if self.name == "cpu" else contextlib.nullcontext():
            if self.name == "cpu" and self._op in recurrent_reference.OPS:
                cell = self._settings.get("rnn_mode") or "lstm"
                time_major = self._settings.get("time_major")
                cell = tf.compat.as_text(cell)
                spelt_out = recurrent_reference.traced(
                    self._op, cell, time_major is not False, batch[0].dtype
                )
                with record.stop_recording():  # The job's own tape may be open.
                    return spelt_out(*batch)
            if (
                self.name == "cpu"
                and self._op == "FusedBatchNormGradV3"
                and self._settings.get("is_training", True)
            ):
                axes = (
                    [0, 2, 3]
                    if tf.compat.as_text(self._settings.get("data_format", "")) == "NCHW"
                    else [0, 1, 2]
                )
                batch = [*batch[:3], *tf.nn.moments(tf.cast(batch[1], tf.float32), axes), batch[5]]
            return execute.quick_execute(
                self._op.encode(), self._count, list(batch), self._attributes, context.context()
            )

    def read(self, batch: Any) -> State:
        """Return a copy of the variables among the op's inputs or, with no weights among them, of its float
        inputs too.
        """
        return state_of(batch, {}, len(batch))

    def trial(self, batch: Any, state: State, gradients: Sequence[np.ndarray] = ()) -> TrialResult:
        """Execute the op on copies of its inputs from `state`, and return its outputs and the variables that it wrote."""
        copies = copies_of([one for one in batch if id(one) in state], state, self.name)
        outputs = self.step([copies.get(id(one), one) for one in batch]) or []
        written = {
            key: one for key, one in copies.items() if one.dtype == tf.resource and WRITES.match(self._op)
        }
        return self.as_trial(outputs)._replace(state=values_after(written, state))

    def as_trial(self, outputs: Sequence[tf.Tensor]) -> TrialResult:
        """Return an op's outputs as a trial's result, without those that are only scratch space."""
        is_gru = "gru" in str(self._settings.get("rnn_mode"))  # Its cell state is of no meaning.
        kept = [
            one
            for at, one in enumerate(outputs[: _MEANINGFUL_OUTPUTS.get(self._op)])
            if not (is_gru and at == 2)
        ]
        return TrialResult(as_arrays(kept), (), {})

    def rehearse(self, batch: Any) -> float:
        """Raise NotImplementedError, since one op is never timed."""
        raise NotImplementedError("One op is never raced.")

    def diagnose(self, fault: Fault | None, differing: Any) -> Fault | None:
        """Return the fault with this op named as its cause, or None if there is no fault."""
        if fault is None:
            return None
        # An update must run beside its variable, and a recurrent kernel on the GPU. The others can be moved.
        in_update = bool(WRITES.match(self._op))
        recurrent = self._op in recurrent_reference.OPS
        evidence = f"{fault.evidence}, in the op {self._op}"
        layers = () if in_update or recurrent else (self._op,)
        return replace(
            fault, evidence=evidence, op=self._op, layers=layers, in_update=in_update, recurrent=recurrent
        )
