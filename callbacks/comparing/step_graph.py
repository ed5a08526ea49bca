"""A traced step as plain definitions, and what is known of it without running it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

CPU = "/device:CPU:0"
MARK = "gradient_of."
"""Begins the name of each node that `gradient_marks.py` puts before an optimizer."""
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
SEEDED = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "Multinomial": "StatelessMultinomial",
    "RandomShuffle": "Identity",
}
"""The ops whose random state lies inside their kernel, each with the op that stands for it in a copy."""
WRITES = re.compile(r"Assign\w*VariableOp|Resource(Sparse)?Apply|ResourceScatter|ResourceStridedSliceAssign")
OUTPUT_ONLY = re.compile(r"PrintV2|Write\w*Summary|FlushSummaryWriter")
_RANDOM = re.compile(r"Random|TruncatedNormal|Multinomial|Shuffle|StatelessSampleDistorted")
_ONLY_TOUCHES_VARIABLES = re.compile(
    r"ReadVariableOp|VarIsInitializedOp|VariableShape|ResourceGather|RngReadAndSkip|RngSkip|Assert$|CheckNumerics"
    r"|(While|If|Case|StatefulPartitionedCall)$|CudnnRNN|LookupTable(Find|Size|Export)|TensorArray|Stack"
)
_EPSILON = {tf.float16.as_datatype_enum: 2.0**-10, tf.bfloat16.as_datatype_enum: 2.0**-7}


class Tap(NamedTuple):
    """A tensor from inside the graph, which the copy gives out as well."""

    node: str
    dtype: int


Tapped = Callable[[Any], Iterable[tuple[str, Tap]]]
"""From a function's definition to the tensors that it should give out, as the definition refers to them."""


class StepGraph:
    """The definition of a traced function, with those of all the functions that it calls."""

    def __init__(self, function: Any) -> None:
        self.definition = function.function_def
        self.library: dict[str, Any] = {}
        pending = [self.definition]
        for definition in pending:
            for name in (called.name for node in definition.node_def for called in functions_of(node)):
                if name not in self.library:
                    self.library[name] = context.get_function_def(name)
                    pending.append(self.library[name])
        self.ops = {node.op for node in self.nodes()}

    def nodes(self) -> Iterator[Any]:
        """Yield every node of the function, and of the functions that it calls."""
        for definition in (self.definition, *self.library.values()):
            yield from definition.node_def

    @property
    def obstacle(self) -> str | None:
        """Return why the graph must not be run twice, such as a stateful op, or None if it may be."""
        for op in sorted(self.ops):
            if op.startswith(("Iterator", "MultiDeviceIterator")):
                return "it reads its data inside its graph"
            known = op in (*SEEDED, *PYTHON) or any(
                p.match(op) for p in (WRITES, OUTPUT_ONLY, _ONLY_TOUCHES_VARIABLES)
            )
            if not known and getattr(op_def_registry.get(op), "is_stateful", True):
                return f"its graph has the op {op}, which must not be run twice"
        return None

    @property
    def draws(self) -> bool:
        """Return whether the graph has any random op."""
        return any(map(is_random, self.ops))

    @property
    def has_hidden_state(self) -> bool:
        """Return whether the graph's next run depends on something that no variable holds: a stateful random
        op, or Python.
        """
        return any(
            op in SEEDED or "PyFunc" in op or op in ("RandomGamma", "RandomPoissonV2") for op in self.ops
        )

    @property
    def epsilon(self) -> float:
        """Return the precision of the coarsest type that the graph computes in, or 0 for float32."""
        return max(
            (_EPSILON.get(node.attr["T"].type, 0.0) for node in self.nodes() if "T" in node.attr), default=0.0
        )

    @property
    def has_nested_marks(self) -> bool:
        """Return whether an optimizer gets marked gradients inside a loop or a branch."""

        def marks(definition: Any, plain: bool) -> Iterator[bool]:
            """Yield, for each marked gradient under a definition, whether it is reached through plain calls alone."""
            for node in definition.node_def:
                if marked_weight(node.name):
                    yield plain
                for called in functions_of(node):
                    yield from marks(self.library[called.name], plain and node.op in CALLS)

        return not all(marks(self.definition, True))


def marked_weight(node_name: str) -> str | None:
    """Return the name of the weight whose gradient a marker node stands for, or None for any other node."""
    leaf = node_name.rpartition("/")[2]
    return leaf.removeprefix(MARK).replace(".", "/") if leaf.startswith(MARK) else None


def marked_gradients(definition: Any) -> Iterable[tuple[str, Tap]]:
    """Return a tap for each marked gradient in a function's definition."""
    nodes = (node for node in definition.node_def if marked_weight(node.name))
    return [(node.input[0], Tap(node.name, node.attr["T"].type)) for node in nodes]


def is_random(op: str) -> bool:
    """Return whether an op draws random numbers, by its name."""
    return bool(_RANDOM.search(op))


def functions_of(node: Any) -> Iterator[Any]:
    """Yield the reference to each function that a node's attributes name, such as a loop's body."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        elif value.HasField("list"):
            yield from value.list.func


def is_backward(node: str) -> bool:
    """Return whether a node's name places it in the backward pass."""
    return "gradient_tape/" in node or "gradients/" in node
