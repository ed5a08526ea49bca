"""The variables that a script's steps touch, by names that are the same in every process and under every plan."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.runner.worker.remedies.fused_updates import SCRATCH
from macml.runner.worker.state import training_state
from macml.runner.worker.state.training_state import Arrays

_SMALL = 4


class StepState:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._own: dict[str, tf.Variable] = {}

    def add_graph(self, name: str, function: Any) -> None:
        """What the graph touches beside the model's own, such as a script's `tf.Variable`."""
        known = [*self.variables().values(), getattr(self._model, "_steps_per_execution", None)]
        others = _others(function.variables, known)
        self._own |= {f"{name}/{index}": variable for index, variable in enumerate(others)}

    def variables(self) -> dict[str, Any]:
        return training_state.variables_of(self._model) | self._own

    def capture(self, *, small: bool = False) -> Arrays:
        """`small` is what a callback may read without reading a weight: metrics, counters, rates and seeds."""
        variables = self.variables()
        return training_state.read({n: v for n, v in variables.items() if not small or self._is_small(n, v)})

    def small_part(self, arrays: Arrays) -> Arrays:
        variables = self.variables()
        return {
            name: array for name, array in arrays.items() if self._is_small(name, variables.get(name, array))
        }

    def _is_small(self, name: str, variable: Any) -> bool:
        is_own_state = name in self._own and not variable.trainable
        return name.startswith("metrics/") or is_own_state or math.prod(variable.shape) <= _SMALL

    def load(self, arrays: Arrays) -> None:
        variables = self.variables()
        if not arrays.keys() <= variables.keys():
            raise training_state.Mismatch("the model has other variables")
        training_state.write({name: variables[name] for name in arrays}, arrays)

    def rate_differs_from(self, arrays: Arrays) -> bool:
        """Callbacks set the learning rate, and no step does. So it shows whether they act as they did."""
        rate = keras_compat.rate_variable(self._model.optimizer)
        names = [name for name, variable in self.variables().items() if variable is rate and name in arrays]
        return any(arrays[name] != rate.numpy() for name in names)


def variables_in(things: Iterable[Any]) -> dict[str, Any]:
    """Of the models, optimizers, metrics and variables that a script hands to `macml.runner.steps`."""
    found: list[Any] = []
    for thing in tf.nest.flatten(list(things)):
        if isinstance(thing, keras.Model):
            found += keras_compat.model_state(thing)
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
    found += filter(lambda state: state is not None, [keras_compat.global_random_state(create=False)])
    return {f"model/{index}": variable for index, variable in enumerate(found)}


def _others(variables: Iterable[tf.Variable], known: Iterable[Any]) -> list[tf.Variable]:
    ids = {
        id(keras_compat.plain_variable(keras_compat.tf_variable(v))) for v in known if hasattr(v, "assign")
    }
    return [v for v in variables if id(keras_compat.plain_variable(v)) not in ids and SCRATCH not in v.name]
