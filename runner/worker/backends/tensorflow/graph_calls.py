"""Sees every graph that is about to run, with the very tensors that it is given."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner.worker.threads import is_main_thread

Handler = Callable[[Any, Sequence[Any], Callable[[], Any]], Any]
"""Takes a concrete function, its inputs followed by those that it captures, and what runs the graph."""


def _unseen(function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Run the graph without showing it to anyone. This is the handler that does nothing."""
    return run()


class GraphCalls:
    """Passes each call of a TensorFlow graph through a handler, which depends on whether a step is under way."""

    def __init__(self, watcher: Handler) -> None:
        """Every graph runs through the `watcher`, which is how the checks hear of it."""
        self._watcher = self._on_the_main_thread = watcher
        self._outside_steps: Handler = _unseen
        self.in_step = False

    @contextlib.contextmanager
    def step(self, watcher: Handler | None = None) -> Iterator[None]:
        """Treat the graphs that run inside the block as part of a step. Another `watcher` may take the checks' place."""
        before = self.in_step, self._on_the_main_thread
        self.in_step = True
        self._on_the_main_thread = watcher or self._on_the_main_thread
        try:
            yield
        finally:
            self.in_step, self._on_the_main_thread = before

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        """Hide the graphs that run inside the block from the checks.

        This is for graphs of ours, which make none of the job's numbers or are shown to the checks in another
        way.
        """
        return self.step(_unseen)

    def hand_others_to(self, handler: Handler) -> None:
        """Give `handler` every graph call outside a step first, such as that of a script's own `tf.function`."""
        self._outside_steps = handler

    def install(self) -> None:
        """Patch TensorFlow so that every eager call of a concrete function goes through the handlers."""
        import tensorflow as tf
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        def call(stock: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
            """Route one graph call to the watcher if it is part of a step, or else first to the handler for
            other calls.
            """
            execute = functools.partial(stock, function, tensor_inputs, captured_inputs)
            # TensorFlow gives a new variable its first value in a graph of that name.
            if not tf.executing_eagerly() or function.graph.name == "initialize_variables":
                return execute()
            inputs = [*tensor_inputs, *captured_inputs]
            is_main = is_main_thread()

            def run() -> Any:
                """Run the graph through the watcher that applies to this thread."""
                return (self._on_the_main_thread if is_main else self._watcher)(function, inputs, execute)

            return run() if self.in_step and is_main else self._outside_steps(function, inputs, run)

        wrap(ConcreteFunction, "_call_flat", call)
