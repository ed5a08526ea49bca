"""Hears every op that runs eagerly on the GPU, and picks the calls that are computed again on the CPU.

TensorFlow keeps its op callbacks and its default device for each thread. So each thread is prepared as it first
touches TensorFlow, however and whenever it was started: the main thread is heard, and the others are given the CPU.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, op_def_registry

from macml.callbacks.comparing.values import variable_type
from macml.callbacks.patching import shadow
from macml.runner.worker.guard.schedule import gap_after
from macml.runner.worker.threads import is_main_thread

# Past this many, the counts start afresh, so that each kind is sampled as if it were new.
_MOST_KINDS = 50_000
# These move or describe data, and compute nothing. The ops that a Python function runs are kept on the CPU.
_PLUMBING = re.compile(
    r"(_EagerConst|Identity|IdentityN|ReadVariableOp|AssignVariableOp|VarHandleOp|VarIsInitializedOp|VariableShape"
    r"|DestroyResourceOp|DisableCopyOnRead|Reshape|Squeeze|ExpandDims|Shape|ShapeN|Size|Rank|StopGradient|EnsureShape"
    r"|Empty|Assert|CheckNumerics\w*|\w*PyFunc\w*|Print\w*|NoOp|StatelessRandomGet\w+)$"
)
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


class OpCall(NamedTuple):
    """One eager run of an op, with what it was given and what it gave."""

    op: str
    inputs: Sequence[Any]
    attributes: Sequence[Any]
    outputs: Sequence[Any]


@dataclass
class _CallCount:
    """How often one op has run at one set of shapes, and the call at which it is next sampled."""

    calls: int = 0
    next_sample: int = 1


class EagerOps:
    """Keeps the latest call of each op for the next check, and hands some calls over at once as samples."""

    def __init__(
        self,
        on_first: Callable[[], None],
        sample: Callable[[OpCall], None],
        on_other_thread: Callable[[], None],
    ) -> None:
        """`on_first` is called for the first op after a check, and `on_other_thread` for GPU work that none can reach."""
        self.is_listening = False
        self._on_first = on_first
        self._sample = sample
        self._on_other_thread = on_other_thread
        self._latest: dict[Any, tuple[Any, ...]] = {}
        self._counts: dict[Any, _CallCount] = {}
        self._ignored: set[Any] = set()
        self._is_paused = False

    @property
    def has_calls(self) -> bool:
        """Whether any op has been heard since `take_latest` was last called."""
        return bool(self._latest)

    def listen(self) -> None:
        """Start to hear the main thread's ops, and to keep those of other threads on the CPU."""
        this_thread = threading.local()

        def read_thread_data(eager: Any) -> Any:
            """Return the eager context's thread-local data, preparing this thread the first time that it asks."""
            if not vars(this_thread):
                this_thread.is_prepared = True
                self._prepare_thread(eager)
            return vars(eager)["_thread_local_data"]

        def write_thread_data(eager: Any, data: Any) -> None:
            """Store the eager context's thread-local data, as the plain attribute would."""
            vars(eager)["_thread_local_data"] = data

        eager = context.context()
        self.is_listening = True
        shadow(context.Context, _thread_local_data=property(read_thread_data, write_thread_data))
        read_thread_data(eager)

    def stop(self) -> None:
        """Stop hearing ops, for good."""
        if self.is_listening and is_main_thread():
            op_callbacks.remove_op_callback(self._hear_main_thread)
        self.is_listening = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run a block whose ops on the main thread are not heard."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def take_latest(self) -> list[OpCall]:
        """Return one call of each op that has run since the last time, and forget them."""
        latest = self._latest
        self._latest = {}
        return [OpCall(tf.compat.as_text(op), *rest) for op, rest in latest.items()]

    def _prepare_thread(self, eager: Any) -> None:
        """Give the calling thread its op callback and, unless it is the main one, the CPU as its default device."""
        if is_main_thread():
            op_callbacks.add_op_callback(self._hear_main_thread)
        elif self.is_listening:
            # Not tf.device, which would open the devices before the script has configured them.
            eager._set_device(_HOST, tf.DeviceSpec.from_string(_HOST))
            op_callbacks.add_op_callback(self._hear_other_thread)

    def _hear_main_thread(
        self, op: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """Keep an op's call for the next check, and sample it if its shapes are new or their turn has come."""
        # This runs for every op, so it does as little as it can.
        if graph is not None or self._is_paused or op in self._ignored or not (outputs or inputs):
            return
        first = outputs[0] if outputs else inputs[0]
        if "GPU" not in first.device or not self.is_listening:
            return
        key = (op, first._shape_tuple(), *[tensor._shape_tuple() for tensor in inputs])
        if (count := self._counts.get(key)) is None:
            if not _computes(tf.compat.as_text(op), inputs, outputs or ()):
                self._ignored.add(op)
                return
            if len(self._counts) >= _MOST_KINDS:
                self._counts.clear()
            count = self._counts[key] = _CallCount()
        if not self._latest:
            self._on_first()
        self._latest[op] = inputs, attributes, outputs
        count.calls += 1
        if count.calls == count.next_sample:
            count.next_sample += gap_after(count.calls)
            self._sample(OpCall(tf.compat.as_text(op), inputs, attributes, outputs))

    def _hear_other_thread(
        self, op: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """Report an op that computes floats on the GPU all the same, by the job's own choice or beside a variable."""
        if graph is not None or not self.is_listening or not (outputs or inputs):
            return
        tensors = [*(outputs or ()), *inputs]
        is_on_gpu = "GPU" in tensors[0].device and any(tensor.dtype.is_floating for tensor in tensors)
        if is_on_gpu and _computes(tf.compat.as_text(op), inputs, outputs or ()):
            self._on_other_thread()


def _computes(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Return whether an op computes numbers that can be compared, and does not just move or hold them."""
    is_a_graph = op_def_registry.get(op) is None  # That is checked whole.
    if is_a_graph or _PLUMBING.match(op):
        return False
    return all(
        one.dtype != tf.variant and (one.dtype != tf.resource or variable_type(one))
        for one in (*inputs, *outputs)
    )
