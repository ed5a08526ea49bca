"""Which variables a script's callbacks read between two steps. A replay must show them those as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensorflow.python.eager.record import VariableWatcher
from tensorflow.python.ops import resource_variable_ops

from macml.callbacks.keras_compat import plain_variable
from macml.callbacks.patching import wrap

_open: list[Reads] = []


def install() -> None:
    def accessed(stock: Callable[[Any], None], variable: Any) -> None:
        note([variable])
        stock(variable)

    wrap(resource_variable_ops, "variable_accessed", accessed)


def note(variables: Iterable[Any]) -> None:
    for reads in _open:
        reads.variables.extend(variables)


class Reads:
    """From its making until `close`. TensorFlow's own watcher hears native code too, but only of trainable variables."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self._watcher = VariableWatcher().__enter__()
        _open.append(self)

    def close(self) -> set[int]:
        """The `id` of each."""
        _open.remove(self)
        found = [*self.variables, *self._watcher.watched_variables()]
        self._watcher.__exit__(None, None, None)
        return {id(plain_variable(variable)) for variable in found}
