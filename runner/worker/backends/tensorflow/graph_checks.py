"""Shows each graph that is about to run on the GPU to the checks, or keeps it off the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.comparing.step_graph import CPU
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.ledger import Call
from macml.runner.worker.threads import is_main_thread


def run_checked(
    guard: Guard, function: Any, inputs: Sequence[Any], run: Callable[[], Any], *, in_step: bool
) -> Any:
    """Register a graph with the checks, `run` it, and return its result. Outside a step, it is sampled here too."""
    engine = engine_of(function)
    is_sent_to_the_cpu = "CPU" in context.context().device_name
    if is_sent_to_the_cpu and not any("GPU" in inputs[at].device for at in engine.written):
        if is_main_thread():
            guard.checks.register_cpu_step()
        elif engine.has_weights:
            guard.say_once("A model is called on another thread. No check can reach it, so it uses the CPU.")
        return run()
    if not is_main_thread():
        guard.report_unchecked("the job makes steps on another thread")
        return run()
    arguments = inputs[: engine.arguments]
    if guard.checks.register_step(Call(engine, inputs), arguments, may_stay=engine.has_weights):
        result = run()
        if not in_step:
            guard.checks.sample_after_step()
        return result
    if engine.has_weights:
        return run()
    # A graph that has no weights, such as a layer's `adapt`, need not take the whole run with it to the CPU.
    with tf.device(CPU):
        return run()
