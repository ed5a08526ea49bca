"""Puts the guard at every step of a script, and leaves `fit`, `evaluate` and `predict` to Keras.

`Calls` holds all that is the same under every library. `tensorflow_calls.py` and `torch_calls.py` add the rest.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from macml.callbacks import keras_compat
from macml.callbacks.events import FaultKind, JobEnded
from macml.callbacks.patching import patched, shadow, wrap
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.worker.backends.step_function import StepFunction
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.link import Diverged, Stop
from macml.runner.worker.script.calls.fit_call import Epochs, EpochsOnOneThread, FitCall
from macml.runner.worker.script.calls.kept_weights import KeepRule, KeptWeights
from macml.runner.worker.script.calls.own_loops import InnerSteps, OwnLoops
from macml.runner.worker.script.calls.recordings import Recordings
from macml.runner.worker.threads import is_main_thread

Stock = Callable[..., Any]


class Calls(abc.ABC):
    """Stands between a script and Keras, and hands each step to the guard."""

    def __init__(self, guard: Guard, on_stop: Callable[[], None] = lambda: None) -> None:
        """`on_stop` may raise something for the script to catch. If not, a stop ends the process."""
        self._guard = guard
        self._on_stop = on_stop
        self._process = os.getpid()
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
        """Whether a fit call or a `steps` loop is under way, so that a stop can write a checkpoint."""
        return self._fit is not None or self._loops.is_resumable

    def install(self) -> None:
        """Patch Keras so that its calls, steps and updates come through this object."""
        wrap(keras.Model, "fit", self._fit_call)
        wrap(keras.Model, "evaluate", self._evaluate_call)
        wrap(keras.Model, "predict", self._whole_call)
        wrap(keras.Model, keras_compat.END_OF_PASS, self._end_of_pass)
        for name in ("train", "test", "predict"):
            wrap(keras.Model, f"make_{name}_function", functools.partial(self._make_function, name))
        for cls, name in keras_compat.optimizer_updates():
            wrap(cls, name, self._update)
        wrap(keras.layers.Layer, "__call__", self._note_layer_call)

    def finish(self) -> None:
        """End any hand-written loop and check all that is unchecked. Call it once the script has ended."""
        self._loops.end()
        self._leave_gpu_if_hidden()
        self._guard.checks.verify()

    def export_trained_model(self) -> None:
        """Score and export the model of the last fit call, if there was one. The script must have ended."""
        if self.kept is not None:
            self.kept.score_and_export(self._guard.folder, self._guard.report, self.first_batch)

    def steps(self, batches: Iterable[Any], things: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield the numbered batches of a `macml.runner.steps` loop that have yet to be trained on."""
        if not self._is_ours() or self.can_save:
            yield from enumerate(batches)
            return
        self._leave_gpu_if_hidden()
        self.has_stepped = True
        with self._guarding():
            yield from self._loops.resumable(batches, things)

    def _is_ours(self) -> bool:
        """Return whether a call is the script's own, and not part of a step, another thread's or a fork's."""
        return os.getpid() == self._process and is_main_thread() and self._is_outside_steps()

    def _ends_the_attempt(self, error: BaseException) -> bool:
        """Return whether an error is a stop, a divergence or perhaps a device's fault, and not the script's own."""
        return isinstance(error, (Stop, Diverged)) or self._is_the_devices_error(error)

    @contextlib.contextmanager
    def _guarding(self, find_model: Callable[[], Any] | None = None) -> Iterator[None]:
        """End the process on a stop or a device's fault inside the block, which the script's `except` could swallow.

        `find_model` names the model to be blamed, where that is not the active one.
        """
        guard = self._guard
        try:
            yield
        except Stop:
            self._on_stop()
            guard.link.leave(JobEnded(finished=False))
        except BaseException as error:
            if not self._ends_the_attempt(error):
                raise
            if find_model is not None:
                guard.set_active_model(find_model())
            raised = describe(error, importing=False, model=guard.model)
            fault = diagnose(Evidence(device="gpu" if guard.is_checked else "cpu", error=raised))
            if guard.may_move and fault.kind is not FaultKind.USER_ERROR:
                guard.link.leave(raised)
            raise

    def _fit_call(self, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        """Run Keras's own `fit` with its steps guarded, recorded or replayed, and return its History."""
        bound = self._bound(stock, model, args, kwargs)
        if bound is None or self.can_save or getattr(model, "optimizer", None) is None:
            return self._whole_call(stock, model, *args, **kwargs)
        self._leave_gpu_if_hidden()
        self._loops.end()
        self._guard.set_active_model(model)
        given = bound.arguments
        theirs = keras_compat.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
        if self.kept is None or self.kept.model is not model:
            self.kept = KeptWeights(model, KeepRule.of_job(self._guard.assignment.job))
        self.kept.begin_fit(given, theirs)
        earlier = self._resume_format_1(model, given, theirs)
        if isinstance(earlier, keras.callbacks.History):
            self.has_stepped = True
            return earlier
        call = FitCall(self._guard, self._recordings, self.kept, given, earlier and earlier.fill)
        epochs = EpochsOnOneThread(call) if keras_compat.ON_TORCH else Epochs(call)
        ours = [epochs] if earlier is None else [earlier, epochs]
        with self._among(given, theirs, ours, model), self._guarding():
            self._fit = call
            try:
                history = stock(*bound.args, **bound.kwargs)
            except BaseException as error:
                if self._ends_the_attempt(error):
                    call.abandon()
                else:
                    call.end(as_planned=False)
                raise
            finally:
                self._fit = None
                self.first_batch = call.first_batch
            call.end(as_planned=True)
            if self._guard.link.told_to_stop:
                raise Stop
        return history

    def _bound(
        self, stock: Stock, model: keras.Model, args: Any, kwargs: Any
    ) -> inspect.BoundArguments | None:
        """Return the arguments of a fit call by name, or None if the call is left to Keras, as with wrong arguments."""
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
        """Put our callbacks after the script's among the arguments of a fit call, for the length of the block."""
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
        """Run Keras's own `evaluate`, as part of the fit call if it is that model's validation."""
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
        """Run a call of Keras that gets no checkpoints, such as `predict`, and check it afterwards if there is time."""
        if not self._is_ours():
            return stock(model, *args, **kwargs)
        self._leave_gpu_if_hidden()
        self._batch = 0
        with self._guarding():
            result = stock(model, *args, **kwargs)
            self._guard.checks.verify_if_cheap()
        return result

    def _end_of_pass(self, stock: Stock, model: keras.Model, logs: Any) -> Any:
        """Tell the fit call that an epoch or an evaluation has made its last step, and let Keras read the metrics."""
        if self._fit is not None and self._fit.model is model and self._is_ours():
            self._fit.end_pass()
        return stock(model, logs)

    def _make_function(self, name: str, stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        """Let Keras make one of a model's step functions, and put a guarded one in its place."""
        attribute = f"{name}_function"
        if getattr(model, attribute, None) is None and self._is_ours():
            self._guard.prepare_model(model, name)
        made = stock(model, *args, **kwargs)
        function = getattr(model, attribute)
        if not hasattr(function, "guarded"):
            step = self._create_step(model, name, function)

            def guarded(source: Any) -> Any:
                """Make one call of the model's step function under the guard."""
                return self._keras_step(model, step, source)

            vars(guarded)["guarded"] = True
            shadow(model, **{attribute: guarded})
        return made and getattr(model, attribute)

    def _keras_step(self, model: keras.Model, step: StepFunction, source: Any) -> Any:
        """Make one call of a step function, as part of a fit call, a hand-written loop or an evaluation."""
        if not self._is_ours():
            return step.stock(source)
        guard = self._guard
        fit = self._fit
        self.has_stepped = True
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
        """Run a step that is neither counted nor saved under the guard, and return its result."""
        steps = (InnerSteps if self.can_save else EvalSteps)(self._guard)
        result = steps.run_step(run, steps.eval_activity(self._batch), eager=eager)
        self._batch += 1
        steps.after_eval_step()
        return result

    def _update(self, stock: Stock, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's update. Outside `fit`, that is a step of a hand-written loop."""
        run = functools.partial(stock, optimizer, *args, **kwargs)
        if not self._is_ours() or self._fit is not None:
            return run()
        with self._guarding():
            self._note_own_loop()
            return self._loops.step(type(optimizer), run, eager=True)

    def _note_layer_call(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer, and count it as work of the script's own process if that has computed real numbers."""
        outputs = stock(*args, **kwargs)
        if not self.has_stepped:
            self.has_stepped = any(map(self._is_computed, keras_compat.nest.flatten(outputs)))
        return outputs

    @abc.abstractmethod
    def _is_outside_steps(self) -> bool:
        """Return whether the library is neither inside a step nor preparing one."""

    @abc.abstractmethod
    def _is_the_devices_error(self, error: BaseException) -> bool:
        """Return whether an error may be the device's fault, so that it must be diagnosed."""

    @abc.abstractmethod
    def _is_computed(self, value: Any) -> bool:
        """Return whether a value is a tensor with real numbers in it."""

    @abc.abstractmethod
    def _leave_gpu_if_hidden(self) -> None:
        """Switch the plan to the CPU if the script's own settings keep the library off the GPU."""

    @abc.abstractmethod
    def _create_step(self, model: keras.Model, name: str, stock: Stock) -> StepFunction:
        """Return the stand-in for a model's "train", "test" or "predict" function."""

    def _resume_format_1(self, model: keras.Model, given: dict[str, Any], callbacks: list[Any]) -> Any:
        """Return what continues this call from a checkpoint of format 1, which only TensorFlow wrote, or None."""
        return None

    def _note_own_loop(self) -> None:  # noqa: B027
        """Hear that a hand-written loop is about to make a step. Most libraries need do nothing then."""
