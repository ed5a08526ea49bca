"""Which variables a script's callbacks read between two steps. A replay must show them those as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensorflow.python.eager.record import VariableWatcher
from tensorflow.python.ops import resource_variable_ops

from macml.callbacks.keras_compat import plain_variable
from macml.callbacks.patching import wrap

_open: list[VariableReads] = []


def install() -> None:
    """Patch TensorFlow so that each read of a variable from Python is noted."""

    def accessed(stock: Callable[[Any], None], variable: Any) -> None:
        """Note that the variable is read, and tell TensorFlow's own watchers."""
        note([variable])
        stock(variable)

    wrap(resource_variable_ops, "variable_accessed", accessed)


def note(variables: Iterable[Any]) -> None:
    """Tell every open watcher that these variables have been read."""
    for reads in _open:
        reads.variables.extend(variables)


class VariableReads:
    """Watches which variables are read until `close`. TensorFlow's own watcher hears only of trainable ones."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self._watcher = VariableWatcher().__enter__()
        _open.append(self)

    def close(self) -> set[int]:
        """Stop watching, and return the `id` of each variable that was read."""
        _open.remove(self)
        found = [*self.variables, *self._watcher.watched_variables()]
        self._watcher.__exit__(None, None, None)
        return {id(plain_variable(variable)) for variable in found}
