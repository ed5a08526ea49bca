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
    return run()


class GraphCalls:
    def __init__(self, watcher: Handler) -> None:
        """Every graph runs through the `watcher`, which is how the checks hear of it."""
        self._watcher = self._on_the_main_thread = watcher
        self._outside_steps: Handler = _unseen
        self.in_step = False

    @contextlib.contextmanager
    def step(self, watcher: Handler | None = None) -> Iterator[None]:
        """Meanwhile, graphs are part of a step. Another `watcher` may take the checks' place."""
        before = self.in_step, self._on_the_main_thread
        self.in_step, self._on_the_main_thread = True, watcher or self._on_the_main_thread
        try:
            yield
        finally:
            self.in_step, self._on_the_main_thread = before

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        """For graphs of ours, which make none of the job's numbers or are shown to the checks in another way."""
        return self.step(_unseen)

    def hand_others_to(self, handler: Handler) -> None:
        """It gets every call outside a step first, as that of a script's own `tf.function`."""
        self._outside_steps = handler

    def install(self) -> None:
        import tensorflow as tf
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        def call(stock: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
            execute = functools.partial(stock, function, tensor_inputs, captured_inputs)
            # TensorFlow gives a new variable its first value in a graph of that name.
            if not tf.executing_eagerly() or function.graph.name == "initialize_variables":
                return execute()
            inputs, is_main = [*tensor_inputs, *captured_inputs], is_main_thread()

            def run() -> Any:
                return (self._on_the_main_thread if is_main else self._watcher)(function, inputs, execute)

            return run() if self.in_step and is_main else self._outside_steps(function, inputs, run)

        wrap(ConcreteFunction, "_call_flat", call)
