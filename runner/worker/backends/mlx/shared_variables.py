"""The child as the worker uses it. Each variable's true value is on one side, and comes to whichever needs it.

A step takes its variables away. Whatever reads or writes one in the worker, be it a callback, a checkpoint or a
graph, must ask TensorFlow for its handle, and that fetches it back first.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.backends.mlx.child import Child


class SharedVariables(Child):
    """The MLX child, and the record of which variables' true values lie there."""

    def __init__(self, on_gpu: bool, on_death: Callable[[int], NoReturn], deadline: float | None) -> None:
        super().__init__(on_gpu, on_death, deadline)
        self.differences: list[str] = []
        self._known: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._away: set[int] = set()
        self._gone: list[int] = []
        """The keys of the variables and steps that exist no more, for the child to forget."""

    def share_variables(self) -> None:
        """Patch TensorFlow so that any use of a variable here first fetches its value back from the child."""
        away = self._away

        def handle(variable: Any) -> Any:
            """Return a variable's handle, after fetching its value if the child holds it."""
            if id(variable) in away:
                self._fetch(variable)
            return variable._handle

        def call(stock: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
            """Fetch the variables of a graph from the child, and then run the graph."""
            for variable in function.variables if away else ():  # A graph took its handles as it was traced.
                handle(variable)
            return stock(function, *args, **kwargs)

        def fetch_all() -> None:
            """Fetch every variable that the child holds."""
            for variable in list(self._known.values()):
                handle(variable)

        shadow(BaseResourceVariable, handle=property(handle))
        wrap(ConcreteFunction, "_call_flat", call)
        os.register_at_fork(before=fetch_all)

    def keys_of(self, variables: Sequence[tf.Variable]) -> list[int]:
        """Return the keys by which the child knows these variables, and start to track the new ones."""
        for variable in variables:
            if id(variable) not in self._known:
                self._known[id(variable)] = variable
                weakref.finalize(variable, self._has_gone, id(variable))
        return list(map(id, variables))

    def values_to_send(self, variables: Mapping[int, tf.Variable]) -> dict[int, np.ndarray]:
        """Return, by key, the values of those variables that the child lacks or that may have changed since
        it had them.
        """
        return {key: np.asarray(variables[key].numpy()) for key in variables.keys() - self._away}

    def give_away(self, variables: Mapping[int, tf.Variable]) -> None:
        """Record that the child now holds the true values of these variables."""
        self._away.update(variables)

    def _fetch(self, variable: Any) -> None:
        """Copy a variable's value back from the child, if that is where it lies."""
        with self.lock, tf.init_scope():  # It may be a trace, on any thread, that asks.
            if id(variable) in self._away:
                value = self.ask("get", id(variable)).astype(variable.dtype.as_numpy_dtype, copy=False)
                tf.raw_ops.AssignVariableOp(resource=variable._handle, value=tf.constant(value))
                self._away.discard(id(variable))

    def _has_gone(self, key: int) -> None:
        """Note that a variable has been collected, so that the child can forget it."""
        self._away.discard(key)
        self._gone.append(key)
