"""Sees every graph that is about to run, with the very tensors that it is given."""

from __future__ import annotations

import contextlib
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
        self.in_step: Sequence[Listener] | None = None
        """While a step is under way, those who are told of its graphs."""
        self.outside_steps: Handler | None = None
        """Gets every other call, as that of a script's own `tf.function`."""

    @contextlib.contextmanager
    def unseen(self) -> Iterator[Sequence[Listener]]:
        """Meanwhile, graphs are neither a step's nor a script's own. Yields those who would have been told."""
        listeners, self.in_step = self.in_step, ()
        try:
            yield listeners or ()
        finally:
            self.in_step = listeners

    def install(self) -> None:
        import tensorflow as tf
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        def call(stock: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
            def run() -> Any:
                if self.in_step and is_main_thread():
                    for listener in self.in_step:
                        listener(function, [*tensor_inputs, *captured_inputs])
                return stock(function, tensor_inputs, captured_inputs)

            # TensorFlow gives a new variable its first value in a graph of that name.
            if not tf.executing_eagerly() or function.graph.name == "initialize_variables":
                return stock(function, tensor_inputs, captured_inputs)
            if self.outside_steps is None or (self.in_step is not None and is_main_thread()):
                return run()
            return self.outside_steps(function, [*tensor_inputs, *captured_inputs], run)

        wrap(ConcreteFunction, "_call_flat", call)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
