"""`Engine`: the child as the worker uses it. It is handed a model's step, and then one batch after another."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.keras_compat import tf_variable
from macml.runner.policy import signatures
from macml.runner.policy.faults import Shows, shown_in
from macml.runner.policy.pasted_log import COLOUR
from macml.runner.worker.engines.mlx import obstacles
from macml.runner.worker.engines.mlx.child import Child, Refused
from macml.runner.worker.engines.mlx.obstacles import CannotMove
from macml.runner.worker.engines.mlx.shared_state import SharedState

# What MLX says when TensorFlow or NumPy asks for the value of a tensor that is being traced.
_FOREIGN_OP = re.compile(r"eval an array (during function transformations|without a primitive)")


class MlxError(tf.errors.InvalidArgumentError):
    """An error in the child, which is judged as one of a device's ops would be."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)


@dataclass(eq=False)
class Loaded:
    """A step that the child holds for as long as this lives."""

    number: int
    variables: dict[int, tf.Variable]
    has_run: bool = False


class Engine:
    def __init__(self, on_gpu: bool, on_death: Callable[[int], NoReturn], quiet: bool = False) -> None:
        self.child = Child(on_gpu, on_death, quiet)
        self.state = SharedState(self.child)
        self._numbers, self._dropped = itertools.count(), list[int]()

    def load(self, model: keras.Model, name: str, batch: Any, function: Any) -> Loaded:
        """`function` is the same step as TensorFlow has traced it. Raises CannotMove."""
        from macml.runner.worker.engines.mlx import packing  # It needs Keras 3.

        groups = [list(map(tf_variable, group)) for group in packing.variable_groups(model, name)]
        variables = list(itertools.chain.from_iterable(groups))
        obstacles.check_the_graph(model, function, variables)
        try:
            packed = packing.pack(model, name)
        except Exception as error:
            raise CannotMove(f"Keras cannot describe it by get_config ({_gist(str(error))})") from None
        keys = [self.state.keys_of(group) for group in groups]
        loaded = Loaded(next(self._numbers), {id(variable): variable for variable in variables})
        weakref.finalize(loaded, self._dropped.append, loaded.number)
        with self.child.lock:
            self.child.ask("forget", _drained(self._dropped), _drained(self.state.gone))
            arrays = self.state.at_home(loaded.variables)
            self._ask(loaded, "load", packed, name, keys, as_arrays(batch), arrays)
        return loaded

    def step(self, loaded: Loaded, batch: Any) -> Any:
        with self.child.lock:
            outputs = self._ask(loaded, "step", as_arrays(batch), self.state.at_home(loaded.variables), True)
            self.state.give_away(loaded.variables)
        loaded.has_run = True
        return outputs

    def rehearse(self, loaded: Loaded, batch: Any) -> None:
        """A step from the state that was loaded, of which nothing is kept."""
        self._ask(loaded, "step", as_arrays(batch), {}, False)

    def probe(self, loaded: Loaded, batch: Any, state: Sequence[np.ndarray], gradients: Any) -> Any:
        return self._ask(loaded, "probe", as_arrays(batch), state, gradients)

    def _ask(self, loaded: Loaded, method: str, *arguments: Any) -> Any:
        try:
            return self.child.ask(method, loaded.number, *arguments)
        except Refused as error:
            said = str(error)
        if loaded.has_run or signatures.find(said, among=shown_in(Shows.GPU_ERROR)):
            raise MlxError(said)
        if _FOREIGN_OP.search(said):
            layer = re.search(r"when calling (\w+)\.call", said)
            raise CannotMove(
                f"{f'its {layer[1]} layer' if layer else 'it'} uses an op of TensorFlow or NumPy"
            )
        raise CannotMove(f"its step fails there ({_gist(said)})")


def as_arrays(batch: Any) -> Any:
    return keras.tree.map_structure(np.asarray, batch, none_is_leaf=False)


def _drained(items: list[int]) -> list[int]:
    """A finalizer may add to them at any moment."""
    return [items.pop() for _ in range(len(items))]


def _gist(message: str) -> str:
    lines = [line.strip() for line in COLOUR.sub("", message).splitlines() if line.strip()]
    return next((line for line in lines if "Exception encountered" not in line), "")[:200]
