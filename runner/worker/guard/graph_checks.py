"""Shows each graph that is about to run on the GPU to the checks, or keeps it off the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.comparing.step_graph import CPU
from macml.runner.worker.engines.tensorflow.graph_calls import is_main_thread
from macml.runner.worker.guard.background import Call
from macml.runner.worker.guard.checks import Checks
from macml.runner.worker.guard.reporter import Reporter


class GraphChecks:
    def __init__(self, reporter: Reporter, checks: Checks) -> None:
        self._reporter, self._checks = reporter, checks

    def run(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any], in_step: bool) -> Any:
        engine = engine_of(function)
        if "CPU" in context.context().device_name and not any(
            "GPU" in inputs[at].device for at in engine.written
        ):
            if is_main_thread():
                self._checks.saw_the_cpu()
            elif engine.has_weights:
                self._reporter.say_once(
                    "A model is called on another thread. No check can reach it, so it uses the CPU."
                )
            return run()
        if not is_main_thread():
            self._reporter.unchecked("the job makes steps on another thread")
            return run()
        # One that has no weights, such as a layer's `adapt`, need not take the whole run with it.
        if not self._checks.saw(
            Call(engine, inputs), inputs[: engine.arguments], may_stay=engine.has_weights
        ):
            with contextlib.nullcontext() if engine.has_weights else tf.device(CPU):
                return run()
        result = run()
        if not in_step:
            self._checks.after_step()
        return result
