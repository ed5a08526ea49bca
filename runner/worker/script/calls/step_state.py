"""The variables that a script's steps touch, by names that are the same in every process and under every plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.comparing.graph_engine import engine_of
from macml.runner.worker.remedies.fused_updates import SCRATCH
from macml.runner.worker.state import training_state
from macml.runner.worker.state.training_state import Arrays

_SMALL = 4


class StepState:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._own: dict[str, tf.Variable] = {}
        self._written: set[int] | None = None
        """The variables that steps change, if there is a graph to tell."""

    def add_graph(self, name: str, function: Any, inputs: Sequence[Any]) -> None:
        """What the graph touches beside the model's own, such as a script's `tf.Variable`."""
        known = [*self.variables().values(), getattr(self._model, "_steps_per_execution", None)]
        others = _others(function.variables, known)
        self._own |= {f"{name}/{index}": variable for index, variable in enumerate(others)}
        engine = engine_of(function)
        handles = {id(inputs[at]) for at in engine.written}
        written = {_id_of(one) for handle, one in engine.variables.items() if handle in handles}
        self._written = written | (self._written or set())

    def variables(self) -> dict[str, Any]:
        return training_state.variables_of(self._model) | self._own

    def capture(self, *, small: bool = False) -> Arrays:
        """`small` is what a callback may read without reading a weight: metrics, counters, rates and seeds."""
        variables = self.variables()
        return training_state.read({n: v for n, v in variables.items() if not small or self._is_small(n, v)})

    def changed_by_steps(self, ids: set[int]) -> dict[str, Any]:
        """Those of these variables that a replay would leave stale."""
        ids = ids if self._written is None else ids & self._written
        rate = keras_compat.rate_variable(self._model.optimizer)
        return (
            {n: v for n, v in self.variables().items() if v is not rate and _id_of(v) in ids} if ids else {}
        )

    def is_whole(self, arrays: Arrays) -> bool:
        return all(name in arrays for name in self.variables() if name.startswith("model/"))

    def are_small(self, variables: dict[str, Any]) -> bool:
        return all(self._is_small(name, variable) for name, variable in variables.items())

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

    def set_otherwise_than(self, arrays: Arrays) -> bool:
        """What no step changes, such as the learning rate, shows whether the callbacks act as they did."""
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


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Another device may have computed one of them."""
    return a.shape == b.shape and a.dtype.kind == "f" and np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True)


def _id_of(variable: Any) -> int:
    return id(keras_compat.plain_variable(keras_compat.tf_variable(variable)))


def _others(variables: Iterable[tf.Variable], known: Iterable[Any]) -> list[tf.Variable]:
    ids = {_id_of(one) for one in known if hasattr(one, "assign")}
    return [one for one in variables if _id_of(one) not in ids and SCRATCH not in one.name]
