"""Sees every graph that is about to run, with the very tensors that it is given."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from macml.callbacks.patching import wrap

Listener = Callable[[Any, Sequence[Any]], None]
"""Takes a concrete function, and its inputs followed by those that it captures."""
Handler = Callable[[Any, Sequence[Any], Callable[[], Any]], Any]
"""Takes the same, and what runs the graph."""


class GraphCalls:
    def __init__(self) -> None:
        self._listeners: Sequence[Listener] | None = None
        self._outside_steps: Handler | None = None

    @property
    def in_step(self) -> bool:
        return self._listeners is not None

    @contextlib.contextmanager
    def step(self, *listeners: Listener) -> Iterator[None]:
        """Meanwhile, only these are told of the graphs that run."""
        before, self._listeners = self._listeners, listeners
        try:
            yield
        finally:
            self._listeners = before

    def hand_others_to(self, handler: Handler) -> None:
        """It gets every call outside a step, as that of a script's own `tf.function`."""
        self._outside_steps = handler

    def install(self) -> None:
        import tensorflow as tf
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        def call(stock: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
            run = functools.partial(stock, function, tensor_inputs, captured_inputs)
            # TensorFlow gives a new variable its first value in a graph of that name.
            if not tf.executing_eagerly() or function.graph.name == "initialize_variables":
                return run()
            if self._listeners is not None and is_main_thread():
                for listener in self._listeners:
                    listener(function, [*tensor_inputs, *captured_inputs])
            elif self._outside_steps is not None:
                return self._outside_steps(function, [*tensor_inputs, *captured_inputs], run)
            return run()

        wrap(ConcreteFunction, "_call_flat", call)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
