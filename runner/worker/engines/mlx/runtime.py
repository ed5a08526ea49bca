"""The child as the worker uses it. Each variable's true value is on one side, and comes to whichever needs it.

A step takes its variables away. Whatever reads or writes one in the worker, be it a callback, a checkpoint or a
graph, must ask TensorFlow for its handle, and that fetches it back first.
"""

from __future__ import annotations

import importlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from macml.callbacks.engine import Engine
from macml.callbacks.keras_compat import KERAS_3
from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.engines import CannotMove
from macml.runner.worker.engines.mlx.child import Child


class Runtime(Child):
    def __init__(self, on_gpu: bool, on_death: Callable[[int], NoReturn], deadline: float | None) -> None:
        super().__init__(on_gpu, on_death, deadline)
        self.differences: list[str] = []
        self._known: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        self._away: set[int] = set()
        self._gone: list[int] = []
        """The keys of the variables and steps that exist no more, for the child to forget."""

    def load(self, model: Any, name: str, batch: Any) -> Engine:
        if not KERAS_3:
            raise CannotMove("it is built with Keras 2")
        # A finalizer may add to them at any moment.
        self.ask("forget", [self._gone.pop() for _ in range(len(self._gone))])
        engine = importlib.import_module(f"{__package__}.engine").MlxEngine(self, model, name, batch)
        weakref.finalize(engine, self._gone.append, id(engine))
        return engine

    def share_variables(self) -> None:
        away = self._away

        def handle(variable: Any) -> Any:
            if id(variable) in away:
                self._fetch(variable)
            return variable._handle

        def call(stock: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
            for variable in function.variables if away else ():  # A graph took its handles as it was traced.
                handle(variable)
            return stock(function, *args, **kwargs)

        def fetch_all() -> None:
            for variable in list(self._known.values()):
                handle(variable)

        shadow(BaseResourceVariable, handle=property(handle))
        wrap(ConcreteFunction, "_call_flat", call)
        os.register_at_fork(before=fetch_all)

    def keys_of(self, variables: Sequence[tf.Variable]) -> list[int]:
        for variable in variables:
            if id(variable) not in self._known:
                self._known[id(variable)] = variable
                weakref.finalize(variable, self._has_gone, id(variable))
        return list(map(id, variables))

    def at_home(self, variables: Mapping[int, tf.Variable]) -> dict[int, np.ndarray]:
        """The values that the child lacks, or that may have changed since it had them."""
        return {key: np.asarray(variables[key].numpy()) for key in variables.keys() - self._away}

    def give_away(self, variables: Mapping[int, tf.Variable]) -> None:
        self._away.update(variables)

    def _fetch(self, variable: Any) -> None:
        with self.lock, tf.init_scope():  # It may be a trace, on any thread, that asks.
            if id(variable) in self._away:
                value = self.ask("get", id(variable)).astype(variable.dtype.as_numpy_dtype, copy=False)
                tf.raw_ops.AssignVariableOp(resource=variable._handle, value=tf.constant(value))
                self._away.discard(id(variable))

    def _has_gone(self, key: int) -> None:
        self._away.discard(key)
        self._gone.append(key)
