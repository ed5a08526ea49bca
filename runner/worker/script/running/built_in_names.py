"""`--sweep learning_rate`, `batch_size` and `epochs`, for a script that has no name for them."""

from __future__ import annotations

import dis
import inspect
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from macml.callbacks.events import ErrorRaised, Notice
from macml.callbacks.patching import wrap
from macml.runner.worker.link import Link

_NAME_IT = "Give the value a name at the top of the script, and sweep that."


class BuiltInNames:
    """Puts a trial's values into the script's calls of `compile` and `fit`, or stops the sweep if they cannot act."""

    def __init__(self, values: Mapping[str, float], link: Link) -> None:
        self._values = values
        self._link = link
        self._replaced: dict[str, set[float]] = defaultdict(set)
        """The script's own values."""
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_fitted = False

    def install(self, keras: Any) -> None:
        """Patch this Keras, if the trial has any such value."""
        self._keras = keras
        if "learning_rate" in self._values:
            wrap(keras.Model, "compile", self._compile)
        if self._values:
            wrap(keras.Model, "fit", self._fit)

    def finish(self) -> None:
        """Stop the sweep if the script has ended without a call that one of the values could reach."""
        for name in self._values.keys() - self._replaced.keys():
            self._refuse(name, f"the script never calls {'compile' if name == 'learning_rate' else 'fit'}")

    def _compile(self, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Model.compile`, and give the optimizer the trial's learning rate."""
        result = stock(model, *args, **kwargs)
        optimizer = model.optimizer
        # A schedule is refused at `fit`, since this model may only predict.
        if optimizer is not None and optimizer not in self._optimizers and not _has_schedule(optimizer):
            self._optimizers.add(optimizer)
            self._note("learning_rate", float(f"{float(optimizer.learning_rate.numpy()):.6g}"))
            optimizer.learning_rate = float(self._values["learning_rate"])
        return result

    def _fit(self, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Model.fit`, and give it the trial's batch size and epochs."""
        try:
            bound = inspect.signature(stock).bind(model, *args, **kwargs)
        except TypeError:  # Keras has the words for it.
            return stock(model, *args, **kwargs)
        given = bound.arguments
        if "learning_rate" in self._values and getattr(model, "optimizer", None) is not None:
            self._check_the_rate(model, given.get("callbacks") or [])
            if not self._has_fitted:  # Loading a model puts its stored rate back, after compiling.
                model.optimizer.learning_rate = float(self._values["learning_rate"])
        x = given.get("x")
        if "batch_size" in self._values and not (hasattr(x, "shape") or isinstance(x, list | tuple | dict)):
            self._refuse(
                "batch_size", f"fit is given a {type(x).__name__.lstrip('_')}, which is batched already"
            )
        for name, default in (("batch_size", 32), ("epochs", 1)):
            if name in self._values:
                self._note(name, given.get(name) or default)
                given[name] = self._values[name]
        self._has_fitted = True
        return stock(*bound.args, **bound.kwargs)

    def _check_the_rate(self, model: Any, callbacks: Any) -> None:
        """Stop the sweep if something in this fit call would override the learning rate."""
        if _has_schedule(model.optimizer):
            self._refuse("learning_rate", "the optimizer follows a schedule")
        if any(
            hasattr(one, "apply_gradients") and one is not model.optimizer for one in vars(model).values()
        ):
            self._refuse("learning_rate", "the model holds optimizers of its own")
        listed = getattr(callbacks, "callbacks", callbacks)
        for callback in listed if isinstance(listed, list | tuple) else [listed]:
            if isinstance(callback, self._keras.callbacks.LearningRateScheduler) and _ignores_the_rate(
                callback.schedule
            ):
                self._refuse("learning_rate", "a LearningRateScheduler sets the rate of every epoch")

    def _note(self, name: str, own: float) -> None:
        """Remember the script's own value for a name, and say so if it has used another before."""
        before = self._replaced[name]
        if before and own not in before:
            self._link.send(
                Notice(
                    f"The script uses more than one value of {name} ({min(before):g} and {own:g}), and the sweep "
                    f"replaces them all. To vary only one: {_NAME_IT.lower()}"
                )
            )
        before.add(own)

    def _refuse(self, name: str, cause: str) -> NoReturn:
        """End the trial as bad input, because sweeping this name would have no effect."""
        # Not an exception, which the script's `except` could swallow.
        self._link.leave(ErrorRaised("input", f"--sweep {name} would have no effect: {cause}. {_NAME_IT}"))


def _has_schedule(optimizer: Any) -> bool:
    """Return whether an optimizer's learning rate is anything but a number."""
    config = getattr(optimizer, "inner_optimizer", optimizer).get_config()
    return not isinstance(config.get("learning_rate"), numbers.Real)


def _ignores_the_rate(schedule: Any) -> bool:
    """Return whether a function of the epoch and the rate never reads its second argument."""
    if not inspect.isfunction(schedule):
        return not inspect.ismethod(schedule) and hasattr(
            schedule, "get_config"
        )  # One of Keras's own schedules.
    code = schedule.__code__
    if code.co_argcount < 2:
        return not (code.co_flags & inspect.CO_VARARGS or {"learning_rate", "lr"} & {*code.co_names})
    rate = code.co_varnames[1]
    return not any(one.opname.startswith("LOAD") and one.argval == rate for one in dis.get_instructions(code))
