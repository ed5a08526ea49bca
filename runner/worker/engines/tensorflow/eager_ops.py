"""Hears every op that runs eagerly on the GPU, and picks those that are computed again on the CPU."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, op_def_registry

from macml.callbacks.comparing.values import variable_type
from macml.callbacks.patching import shadow, wrap

LONGEST_STRETCH = 200
_MOST_KINDS = 2000
# These move or describe data, and compute nothing. The ops that a Python function runs are kept on the CPU.
_PLUMBING = re.compile(
    r"(_EagerConst|Identity|IdentityN|ReadVariableOp|AssignVariableOp|VarHandleOp|VarIsInitializedOp|VariableShape"
    r"|DestroyResourceOp|DisableCopyOnRead|Reshape|Squeeze|ExpandDims|Shape|ShapeN|Size|Rank|StopGradient|EnsureShape"
    r"|Empty|Assert|CheckNumerics\w*|\w*PyFunc\w*|Print\w*|NoOp|StatelessRandomGet\w+)$"
)
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


class OpCall(NamedTuple):
    """One call of an eager op."""

    op: str
    inputs: Sequence[Any]
    attributes: Sequence[Any]
    outputs: Sequence[Any]


def next_sample(calls: int, share: int = 4) -> int:
    """Return how many calls to leave before the next sample, after so many `calls`.

    The gap grows with them, so that a short run is sampled closely too.
    """
    return min(LONGEST_STRETCH, max(1, calls // share))


class EagerOps:
    """Listens to the eager ops on the GPU, and keeps or samples their calls for a check."""

    def __init__(self, begin: Callable[[], None], sample: Callable[[OpCall], None]) -> None:
        """Prepare to listen.

        `begin` hears when an op runs and none awaited a check. `sample` gets some calls of each op and shape.
        """
        self._begin = begin
        self._sample = sample
        self._latest: dict[Any, tuple[Any, ...]] = {}
        self._kinds: dict[Any, list[int]] = {}
        """For each op and shape, the calls so far and the next to be sampled."""
        self._ignored: set[Any] = set()
        self.is_listening = self._is_paused = False

    def listen(self) -> None:
        """Start to hear every eager op, and keep the ops of new threads on the CPU."""
        op_callbacks.add_op_callback(self._hear)
        wrap(threading.Thread, "start", _start_on_the_cpu)
        self.is_listening = True

    def stop(self) -> None:
        """Stop hearing eager ops."""
        if self.is_listening:
            op_callbacks.remove_op_callback(self._hear)
            self.is_listening = False

    def pause(self, is_paused: bool) -> bool:
        """Pause or resume listening, and return whether it was paused before."""
        before = self._is_paused
        self._is_paused = is_paused
        return before

    @property
    def are_awaited(self) -> bool:
        """Return whether any op has run on the GPU since `take_latest`, and so awaits a check."""
        return bool(self._latest)

    def take_latest(self) -> list[OpCall]:
        """Return the latest call of each op that has run since the last time, and forget them."""
        latest = self._latest
        self._latest = {}
        return [OpCall(tf.compat.as_text(op), *rest) for op, rest in latest.items()]

    def _hear(
        self, op: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """Keep a call that computed on the GPU as its op's latest, and pass it to `sample` if its turn has come."""
        # This runs for every op, so it does as little as it can.
        if graph is not None or self._is_paused or op in self._ignored or not (outputs or inputs):
            return
        first = outputs[0] if outputs else inputs[0]
        if "GPU" not in first.device:
            return
        key = (op, first._shape_tuple()) if len(self._kinds) < _MOST_KINDS else op
        if (kind := self._kinds.get(key)) is None:
            if not _computes(tf.compat.as_text(op), inputs, outputs or ()):
                self._ignored.add(op)
                return
            kind = self._kinds[key] = [0, 1]
        if not self._latest:
            self._begin()
        self._latest[op] = inputs, attributes, outputs
        kind[0] += 1
        if kind[0] == kind[1]:
            kind[1] += next_sample(kind[0])
            self._sample(OpCall(tf.compat.as_text(op), inputs, attributes, outputs))


def _computes(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Return whether an eager op computes numbers that can be compared, and does not only move or describe data."""
    is_a_graph = op_def_registry.get(op) is None  # Which is checked whole.
    if is_a_graph or _PLUMBING.match(op):
        return False
    return all(
        one.dtype != tf.variant and (one.dtype != tf.resource or variable_type(one))
        for one in (*inputs, *outputs)
    )


def _start_on_the_cpu(stock: Callable[..., Any], thread: threading.Thread) -> Any:
    """Start a thread with the CPU as its default device. Only the main thread's ops can be heard."""

    def run(own: Callable[[], Any]) -> Any:
        """Make the CPU this thread's default device, and then run the thread's own code."""
        # Not tf.device, which would open the devices before the script has configured them.
        context.context()._set_device(_HOST, tf.DeviceSpec.from_string(_HOST))
        return own()

    shadow(thread, run=functools.partial(run, thread.run))
    return stock(thread)
