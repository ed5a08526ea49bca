"""What `Calls` does only under TensorFlow: it follows graphs and gradient tapes, and resumes format 1."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.ops import EagerTensor

from macml.callbacks import keras_compat
from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.comparing.layer_scopes import models_in
from macml.callbacks.patching import wrap
from macml.runner.worker.backends.tensorflow import reads
from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
from macml.runner.worker.backends.tensorflow.model_step import ModelStep
from macml.runner.worker.script.calls import format_1
from macml.runner.worker.script.calls.calls import Calls, Stock
from macml.runner.worker.threads import is_main_thread

_OWN_LOOP = "the script trains it with a GradientTape of its own"


class TensorFlowCalls(Calls):
    """Guards the calls of a script whose Keras computes with TensorFlow."""

    def install(self) -> None:
        """Patch Keras's calls, and also hear of the script's own graphs and gradients."""
        super().install()
        wrap(tf.GradientTape, "gradient", self._note_gradient)
        reads.install()
        tensorflow_of(self._guard).graphs.hand_others_to(self.graph_call)

    def graph_call(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Run a `tf.function` of the script's own, as a step if it uses trainable variables, and return its result."""
        reads.note(function.variables)
        if not any(variable.trainable for variable in function.variables) or os.getpid() != self._process:
            return run()
        if not is_main_thread():
            return run()
        self._leave_gpu_if_hidden()
        self.has_stepped = True
        if self._fit is not None:
            self._fit.model_was_run()
        if record.could_possibly_record():  # Part of an eager step.
            return run()
        with self._guarding(lambda: max(models_in(function), key=_count_weights, default=None)):
            if self._fit is None and _updates_weights(function, inputs):
                self._note_own_loop()
                return self._loops.step(function, run)
            return self._run_eval_step(run)

    def _is_outside_steps(self) -> bool:
        """Return whether no step is running and no graph is being traced."""
        return not tensorflow_of(self._guard).graphs.in_step and tf.executing_eagerly()

    def _is_the_devices_error(self, error: BaseException) -> bool:
        """Return whether an op has raised this error, other than to say that the data has run out."""
        return isinstance(error, tf.errors.OpError) and not isinstance(error, tf.errors.OutOfRangeError)

    def _is_computed(self, value: Any) -> bool:
        """Return whether a value is a tensor with real numbers in it, and not a symbolic one."""
        return isinstance(value, EagerTensor)

    def _leave_gpu_if_hidden(self) -> None:
        """Switch the plan to the CPU if the script has hidden the GPU from TensorFlow."""
        tensorflow_of(self._guard).leave_gpu_if_hidden()

    def _create_step(self, model: keras.Model, name: str, stock: Stock) -> ModelStep:
        """Return the stand-in for one of a model's step functions."""
        return ModelStep(self._guard, model, name, stock)

    def _resume_format_1(self, model: keras.Model, given: dict[str, Any], callbacks: list[Any]) -> Any:
        """Return the History of a finished call of format 1, the callback that continues an unfinished one, or None."""
        return format_1.resume(model, self._recordings, given, callbacks)

    def _note_own_loop(self) -> None:
        """Keep the steps on TensorFlow, since MLX cannot take over a hand-written loop."""
        tensorflow_of(self._guard).mlx.keep_step_on_tensorflow(_OWN_LOOP)

    def _update(self, stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's update as `Calls` does, and report one that another thread makes on the GPU."""
        result = super()._update(stock, optimizer, *args, **kwargs)
        if not is_main_thread() and os.getpid() == self._process and tf.executing_eagerly():
            state = keras_compat.optimizer_state(optimizer)
            weights = [*state, *getattr(optimizer, "_trainable_variables", ())]
            if any("GPU" in keras_compat.tf_variable(one).device for one in weights):
                self._guard.report_unseen_work("the job makes steps on another thread")
        return result

    def _note_gradient(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Compute a tape's gradient, and count that as work of the script's own process."""
        if tf.executing_eagerly() and os.getpid() == self._process:
            self.has_stepped = True
        return stock(*args, **kwargs)


def _updates_weights(function: Any, inputs: Sequence[Any]) -> bool:
    """Return whether a graph writes to a trainable variable."""
    engine = engine_of(function)
    return any(getattr(engine.variables.get(id(inputs[at])), "trainable", False) for at in engine.written)


def _count_weights(model: keras.Model) -> int:
    """Return how many weights a model has."""
    return len(model.weights)
