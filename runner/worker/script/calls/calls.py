"""Puts the guard at every step of a script, and leaves `fit`, `evaluate` and `predict` to Keras."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework.ops import EagerTensor

from macml.callbacks import keras_compat
from macml.callbacks.comparing.layer_scopes import models_in
from macml.callbacks.events import FaultKind, JobEnded
from macml.callbacks.patching import patched, shadow, wrap
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
from macml.runner.worker.backends.tensorflow.model_step import ModelStep
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.link import Diverged, Stop
from macml.runner.worker.script.calls import format_1, reads
from macml.runner.worker.script.calls.fit_call import Epochs, FitCall
from macml.runner.worker.script.calls.kept_weights import KeepRule, KeptWeights
from macml.runner.worker.script.calls.own_loops import InnerSteps, OwnLoops
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.threads import is_main_thread

Stock = Callable[..., Any]
_OWN_LOOP = "the script trains it with a GradientTape of its own"


class Calls:
    def __init__(self, guard: Guard, on_stop: Callable[[], None] = lambda: None) -> None:
        """`on_stop` may raise something for the script to catch. If not, a stop ends the process."""
        self._guard, self._on_stop, self._process = guard, on_stop, os.getpid()
        self._recordings = Recordings(guard)
        self._loops = OwnLoops(guard, self._recordings)
        self._fit: FitCall | None = None
        self._batch = 0
        self.has_stepped = False
        self.kept: KeptWeights | None = None
        """Follows the model of the last fit call."""
        self.first_batch: Any = None
        """Of the last fit call."""

    @property
    def can_save(self) -> bool:
        return self._fit is not None or self._loops.is_resumable

    def install(self) -> None:
        wrap(keras.Model, "fit", self._fit_call)
        wrap(keras.Model, "evaluate", self._evaluate_call)
        wrap(keras.Model, "predict", self._whole_call)
        wrap(keras.Model, keras_compat.END_OF_PASS, self._end_of_pass)
        for name in ("train", "test", "predict"):
            wrap(keras.Model, f"make_{name}_function", functools.partial(self._make_function, name))
        for cls, name in keras_compat.optimizer_updates():
            wrap(cls, name, self._update)
        wrap(tf.GradientTape, "gradient", self._gradient)
        wrap(keras.layers.Layer, "__call__", self._note_layer_call)
        reads.install()
        tensorflow_of(self._guard).graphs.hand_others_to(self.graph_call)

    def finish(self) -> None:
        """After the last number that the script can report."""
        self._loops.end()
        self._guard.checks.verify()

    def export_trained_model(self) -> None:
        """Score and export the model of the last fit call, if there was one. The script must have ended."""
        if self.kept is not None:
            self.kept.score_and_export(self._guard.folder, self._guard.report, self.first_batch)

    def steps(self, batches: Iterable[Any], things: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        if not self._is_ours() or self.can_save:
            yield from enumerate(batches)
            return
        tensorflow_of(self._guard).leave_gpu_if_hidden()
        self.has_stepped = True
        with self._guarding():
            yield from self._loops.resumable(batches, things)

    def _is_ours(self) -> bool:
        """Whether a call is the script's own, and not part of a step or of a graph that is being traced."""
        here = os.getpid() == self._process and is_main_thread()
        return here and not tensorflow_of(self._guard).graphs.in_step and tf.executing_eagerly()

    @contextlib.contextmanager
    def _guarding(self, function: Any = None) -> Iterator[None]:
        """A stop or a device's fault ends the process here, since the script's `except` could swallow it."""
        guard = self._guard
        try:
            yield
        except Stop:
            self._on_stop()
            guard.link.leave(JobEnded(finished=False))
        except tf.errors.OutOfRangeError:
            raise
        except (tf.errors.OpError, Diverged) as error:
            if function is not None:
                guard.set_active_model(
                    max(models_in(function), key=lambda model: len(model.weights), default=None)
                )
            raised = describe(error, importing=False, model=guard.model)
            fault = diagnose(Evidence(device="gpu" if guard.is_checked else "cpu", error=raised))
            if guard.may_move and fault.kind is not FaultKind.USER_ERROR:
                guard.link.leave(raised)
            raise

    def _fit_call(self, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        bound = self._bound(stock, model, args, kwargs)
        if bound is None or self.can_save or getattr(model, "optimizer", None) is None:
            return self._whole_call(stock, model, *args, **kwargs)
        tensorflow_of(self._guard).leave_gpu_if_hidden()
        self._loops.end()
        self._guard.set_active_model(model)
        given = bound.arguments
        theirs = tf.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
        if self.kept is None or self.kept.model is not model:
            self.kept = KeptWeights(model, KeepRule.of_job(self._guard.assignment.job))
        self.kept.begin_fit(given, theirs)
        earlier = format_1.resume(model, self._recordings, given, theirs)
        if isinstance(earlier, keras.callbacks.History):
            self.has_stepped = True
            return earlier
        call = FitCall(self._guard, self._recordings, self.kept, given, earlier and earlier.fill)
        ours = [Epochs(call)] if earlier is None else [earlier, Epochs(call)]
        with self._among(given, theirs, ours, model), self._guarding():
            self._fit = call
            try:
                history = stock(*bound.args, **bound.kwargs)
            except (tf.errors.OpError, Diverged, Stop):
                call.abandon()
                raise
            except BaseException:
                call.end(as_planned=False)
                raise
            finally:
                self._fit, self.first_batch = None, call.first_batch
            call.end(as_planned=True)
            if self._guard.link.told_to_stop:
                raise Stop
        return history

    def _bound(
        self, stock: Stock, model: keras.Model, args: Any, kwargs: Any
    ) -> inspect.BoundArguments | None:
        """None where the call is left to Keras, which also has the words for arguments that it refuses."""
        if not self._is_ours() or keras_compat.has_strategy(model):
            return None
        try:
            bound = inspect.signature(stock).bind(model, *args, **kwargs)
        except TypeError:
            return None
        bound.apply_defaults()
        return bound

    @contextlib.contextmanager
    def _among(
        self, given: dict[str, Any], theirs: list[Any], ours: list[Any], model: keras.Model
    ) -> Iterator[None]:
        ready = given["callbacks"]
        if not isinstance(ready, keras.callbacks.CallbackList):
            given["callbacks"] = [*theirs, *ours]
            yield
            return
        for callback in ours:
            callback.set_model(model)
            callback.set_params(getattr(ready, "params", None) or {})
        with patched(ready, callbacks=[*theirs, *ours]):
            yield

    def _evaluate_call(self, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        if fit is None or fit.model is not model or not self._is_ours():
            return self._whole_call(stock, model, *args, **kwargs)
        if self.kept is not None and kwargs.get("_use_cached_eval_dataset"):  # Keras's own validation.
            self.kept.note_validation(kwargs)
        fit.evaluating += 1
        try:
            return stock(model, *args, **kwargs)
        finally:
            fit.evaluating -= 1

    def _whole_call(self, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if not self._is_ours():
            return stock(model, *args, **kwargs)
        tensorflow_of(self._guard).leave_gpu_if_hidden()
        self._batch = 0
        with self._guarding():
            result = stock(model, *args, **kwargs)
            self._guard.checks.verify_if_cheap()
        return result

    def _end_of_pass(self, stock: Stock, model: keras.Model, logs: Any) -> Any:
        if self._fit is not None and self._fit.model is model and self._is_ours():
            self._fit.end_pass()
        return stock(model, logs)

    def _make_function(self, name: str, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        attribute = f"{name}_function"
        if getattr(model, attribute, None) is None and self._is_ours():
            self._guard.prepare_model(model, name)
        made = stock(model, *args, **kwargs)
        function = getattr(model, attribute)
        if not hasattr(function, "guarded"):
            step = ModelStep(self._guard, model, name, function)

            def guarded(source: Any) -> Any:
                return self._keras_step(model, step, source)

            vars(guarded)["guarded"] = True
            shadow(model, **{attribute: guarded})
        return made and getattr(model, attribute)

    def _keras_step(self, model: keras.Model, step: ModelStep, source: Any) -> Any:
        if not self._is_ours():
            return step.stock(source)
        guard, fit, self.has_stepped = self._guard, self._fit, True
        guard.set_active_model(model)
        if (
            fit is not None
            and fit.model is model
            and (step.name == "train" or (step.name == "test" and fit.has_begun))
        ):
            with self._guarding():
                return fit.step(step, source)
        if fit is not None:
            fit.model_was_run()
        run = functools.partial(step, source)
        if keras_compat.has_strategy(model):
            guard.say_once("A model under a distribution strategy gets no checkpoints.")
            run = functools.partial(step.stock, source)
        with self._guarding():
            if step.name == "train" and fit is None:
                return self._loops.step(step, run, eager=step.is_eager)
            return self._run_eval_step(run, eager=step.is_eager)

    def _run_eval_step(self, run: Callable[[], Any], eager: bool = False) -> Any:
        steps = (InnerSteps if self.can_save else EvalSteps)(self._guard)
        result = steps.run_step(run, steps.eval_activity(self._batch), eager=eager)
        self._batch += 1
        steps.after_eval_step()
        return result

    def graph_call(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """A `tf.function` of the script's own."""
        reads.note(function.variables)
        if not any(variable.trainable for variable in function.variables) or os.getpid() != self._process:
            return run()
        if not is_main_thread():
            return run()
        tensorflow_of(self._guard).leave_gpu_if_hidden()
        self.has_stepped = True
        if self._fit is not None:
            self._fit.model_was_run()
        if record.could_possibly_record():  # Part of an eager step.
            return run()
        with self._guarding(function):
            if self._fit is None and self._loops.updates_weights(function, inputs):
                tensorflow_of(self._guard).mlx.keep_step_on_tensorflow(_OWN_LOOP)
                return self._loops.step(function, run)
            return self._run_eval_step(run)

    def _update(self, stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(stock, optimizer, *args, **kwargs)
        if not is_main_thread() and os.getpid() == self._process and tf.executing_eagerly():
            result, state = run(), keras_compat.optimizer_state(optimizer)
            weights = [*state, *getattr(optimizer, "_trainable_variables", ())]
            if any("GPU" in keras_compat.tf_variable(one).device for one in weights):
                self._guard.report_unseen_work("the job makes steps on another thread")
            return result
        if not self._is_ours() or self._fit is not None:
            return run()
        with self._guarding():
            tensorflow_of(self._guard).mlx.keep_step_on_tensorflow(_OWN_LOOP)
            return self._loops.step(type(optimizer), run, eager=True)

    def _note_layer_call(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer, and count it as work of the script's own process if that has computed real numbers."""
        outputs = stock(*args, **kwargs)
        if not self.has_stepped:
            self.has_stepped = any(isinstance(one, EagerTensor) for one in tf.nest.flatten(outputs))
        return outputs

    def _gradient(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and os.getpid() == self._process:
            self.has_stepped = True
        return stock(*args, **kwargs)
