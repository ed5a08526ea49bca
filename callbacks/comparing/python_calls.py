"""Python inside a graph. A copy never calls the user's a second time: it gets the answers of the real step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from macml.callbacks.comparing.step_graph import CPU
from macml.callbacks.engine import NotYetComparable
from macml.callbacks.patching import shadow, wrap

_answers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def record() -> None:
    """From now on, keep the latest answer of each Python function that a graph calls.

    No check sees the ops that it runs, so those use the CPU.
    """

    def on_the_cpu(function: Callable[..., Any], *args: Any) -> Any:
        """Call a function with its ops placed on the CPU."""
        with tf.device(CPU):
            return function(*args)

    def call(stock: Callable[..., Any], registry: Any, token: str, device: Any, args: Any) -> Any:
        """Run a graph's Python function on the CPU, keep its answer, and return it."""
        function = registry.get(token)
        # It sets a device of its own.
        if isinstance(function, script_ops.EagerFunc) and function not in _answers:
            shadow(function, _func=functools.partial(on_the_cpu, function._func))
        answer = _answers[function] = on_the_cpu(stock, registry, token, device, args)
        return answer

    wrap(script_ops.FuncRegistry, "__call__", call)


def latest_answer(node: Any) -> list[np.ndarray]:
    """Return what a node's Python function last returned, as arrays, or raise NotYetAnswered."""
    types = node.attr["Tout"].list.type
    function = script_ops._py_funcs.get(node.attr["token"].s.decode())
    if types and (function is None or function not in _answers):
        raise NotYetComparable("it calls Python from inside its graph")
    answer = _answers[function] if types else []
    return [np.array(part) for part in (answer if isinstance(answer, list) else [answer])]


class StandIn:
    """Takes the place of a node. It keeps what it is given, and `answer(turn, given)` says what it gives."""

    def __init__(self, node: Any, takes: Sequence[int], gives: Sequence[int]) -> None:
        """Rewrite `node` in place into a call of this object, with these input and output dtypes."""
        takes = list(takes)
        gives = list(gives)
        node.op = "PyFunc"
        node.device = CPU
        node.ClearField("attr")
        node.attr["token"].s = script_ops._py_funcs.insert(self).encode()
        for name, types in (("Tin", takes), ("Tout", gives)):
            node.attr[name].list.SetInParent()
            node.attr[name].list.type.extend(types)
        self.begin(lambda turn, given: given)

    def begin(self, answer: Callable[[int, list[np.ndarray]], Sequence[np.ndarray]]) -> None:
        """Start a new run of the graph: forget the inputs so far, and use `answer` for each call from now on."""
        self._answer = answer
        self.turns: list[list[np.ndarray]] = []

    def __call__(self, *given: Any) -> list[np.ndarray]:
        """Keep the inputs of this call from the graph, and return the answer for its turn."""
        self.turns.append([np.array(one) for one in given])
        return list(self._answer(len(self.turns) - 1, self.turns[-1]))
