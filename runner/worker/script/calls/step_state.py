"""The variables that a script's steps touch, by names that are the same in every process and under every plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from macml.callbacks import keras_compat
from macml.runner.worker.state import training_state
from macml.runner.worker.state.training_state import Arrays

if keras_compat.ON_TORCH:
    from macml.runner.worker.state import torch_variables

_SMALL = 4


class StepState:
    """Reads and writes all that the steps of one fit call change."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._own: dict[str, Any] = {}
        self._written: set[int] | None = None
        """The variables that steps change, if there is a graph to tell."""

    def add_graph(self, name: str, engine: Any, inputs: Sequence[Any]) -> None:
        """Add the variables that a step's graph touches beside the model's own, such as a script's `tf.Variable`."""
        known = [*self.variables().values(), getattr(self._model, "_steps_per_execution", None)]
        others = _others(engine.function.variables, known)
        self._own |= {f"{name}/{index}": variable for index, variable in enumerate(others)}
        handles = {id(inputs[at]) for at in engine.written}
        written = {_id_of(one) for handle, one in engine.variables.items() if handle in handles}
        self._written = written | (self._written or set())

    def variables(self) -> dict[str, Any]:
        """Return every variable of the call by its name."""
        return training_state.variables_of(self._model) | self._own

    def capture(self, *, small: bool = False) -> Arrays:
        """Return the values of all variables or, with `small`, of only the metrics, counters, rates and seeds."""
        variables = self.variables()
        return training_state.read({n: v for n, v in variables.items() if not small or self._is_small(n, v)})

    def changed_by_steps(self, ids: set[int]) -> dict[str, Any]:
        """Return those of the variables with these ids that steps change, and that a replay would so leave stale."""
        ids = ids if self._written is None else ids & self._written
        rate = keras_compat.rate_variable(self._model.optimizer)
        return (
            {n: v for n, v in self.variables().items() if v is not rate and _id_of(v) in ids} if ids else {}
        )

    def is_whole(self, arrays: Arrays) -> bool:
        """Return whether the arrays include every weight of the model."""
        return all(name in arrays for name in self.variables() if name.startswith("model/"))

    def are_small(self, variables: dict[str, Any]) -> bool:
        """Return whether all of these variables are cheap enough to store after every step."""
        return all(self._is_small(name, variable) for name, variable in variables.items())

    def small_part(self, arrays: Arrays) -> Arrays:
        """Return those of the arrays that are metrics, counters, rates or seeds."""
        variables = self.variables()
        return {
            name: array for name, array in arrays.items() if self._is_small(name, variables.get(name, array))
        }

    def _is_small(self, name: str, variable: Any) -> bool:
        """Return whether a variable is a metric, a counter, a rate or a seed, rather than a weight or a moment."""
        is_own_state = name in self._own and not variable.trainable
        return name.startswith(("metrics/", "random/")) or is_own_state or math.prod(variable.shape) <= _SMALL

    def load(self, arrays: Arrays) -> None:
        """Assign the arrays to the variables of the same names, or raise Mismatch if one has no such variable."""
        variables = self.variables()
        if not arrays.keys() <= variables.keys():
            raise training_state.Mismatch("the model has other variables")
        training_state.write({name: variables[name] for name in arrays}, arrays)

    def set_otherwise_than(self, arrays: Arrays) -> bool:
        """Return whether a variable that only callbacks change, such as the learning rate, differs from these arrays."""
        rate = keras_compat.rate_variable(self._model.optimizer)
        theirs = {
            name: one
            for name, one in self.variables().items()
            if one is rate
            or (name in self._own and self._written is not None and _id_of(one) not in self._written)
        }
        now = training_state.read({name: one for name, one in theirs.items() if name in arrays})
        return not all(
            np.array_equal(one, arrays[name]) or _are_close(one, arrays[name]) for name, one in now.items()
        )


def variables_in(things: Iterable[Any]) -> dict[str, Any]:
    """Return by name the variables of the models, optimizers and metrics that a script gives `macml.runner.steps`."""
    found: list[Any] = []
    for thing in keras_compat.nest.flatten(list(things)):
        if isinstance(thing, keras.Model):
            found += keras_compat.model_state(thing)
            found += torch_variables.list_buffers(thing) if keras_compat.ON_TORCH else []
        elif keras_compat.ON_TORCH and (of_torch := torch_variables.list_variables(thing)) is not None:
            found += of_torch
        elif hasattr(thing, "apply_gradients"):
            found += keras_compat.optimizer_state(thing)
        elif hasattr(thing, "assign"):
            found.append(thing)
        elif hasattr(thing, "variables"):
            found += thing.variables
        else:
            raise TypeError(
                f"steps takes models, optimizers, metrics and variables, not {type(thing).__name__}."
            )
    found += [torch_variables.GlobalGenerators()] if keras_compat.ON_TORCH else []
    found += filter(lambda state: state is not None, [keras_compat.global_random_state(create=False)])
    return {f"model/{index}": variable for index, variable in enumerate(found)}


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two arrays of floats are equal up to the rounding of another device."""
    return a.shape == b.shape and a.dtype.kind == "f" and np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True)


def _id_of(variable: Any) -> int:
    """Return the `id` by which a watcher of reads knows a variable."""
    return id(keras_compat.storage_of(variable))


def _others(variables: Iterable[Any], known: Iterable[Any]) -> list[Any]:
    """Return those of a graph's variables that are neither among the known ones nor a fused update's scratch."""
    from macml.runner.worker.remedies.fused_updates import SCRATCH  # It needs TensorFlow, as any graph does.

    ids = {_id_of(one) for one in known if hasattr(one, "assign")}
    return [one for one in variables if _id_of(one) not in ids and SCRATCH not in one.name]
