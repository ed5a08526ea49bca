"""The child's side: it holds the variables' values, and runs the stateless steps of its copies of the models."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import mlx.core as mx
import numpy as np

from macml.callbacks.patching import patched
from macml.runner.worker.engines.mlx.fixed_draws import fixed_draws
from macml.runner.worker.engines.mlx.packing import unpack, variable_groups, weighing_as_tensorflow

Groups = Sequence[Sequence[Any]]
"""Something for each variable of a step, laid out as `variable_groups` has them."""


class _Step:
    def __init__(self, model: keras.Model, name: str, keys: Groups) -> None:
        self.model, self.name, self.keys = model, name, keys
        self.compile()

    def compile(self) -> None:
        """Afresh, which frees the traces so far."""
        self.run = self._compiled(getattr(self.model, f"{self.name}_step"))
        self.trial = self._compiled(self._trial)

    def _compiled(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        model, name = self.model, self.name
        with patched(model, **{f"{name}_step": step}):
            getattr(model, f"make_{name}_function")(force=True)
        function = getattr(model, f"{name}_function")

        def run(state: Any, data: Any) -> Any:
            result = function(tuple(state), iter([data]))
            # Uncompiled, an op of TensorFlow's would run on a copy of its input, and cut the gradient in silence.
            if not model.jit_compile:
                raise NotImplementedError("it cannot be compiled, as with a loop of unknown length")
            mx.eval(result)  # MLX is lazy, and a fault should show at its own step.
            return result

        return run

    def _trial(self, state: Any, batch: Any) -> Any:
        """The step with fixed draws. It gives out its gradients too."""
        own, optimizer = [], self.model.optimizer
        stock = optimizer and optimizer.stateless_apply

        def apply(moments: Any, gradients: Any, weights: Any) -> Any:
            own.extend(gradients)
            return stock(moments, gradients, weights)

        with fixed_draws(), patched(optimizer or self, stateless_apply=apply):
            outputs, state = getattr(self.model, f"{self.name}_step")(state, batch)
        return (outputs, own), state


class Server:
    def __init__(self, on_gpu: bool) -> None:
        if not on_gpu:
            mx.set_default_device(mx.Device(mx.cpu))
        self._steps: dict[int, _Step] = {}
        self._values: dict[int, Any] = {}
        """Of each variable, by the worker's key for it. Models that share a layer thus share its values."""
        self._types: dict[int, str] = {}
        self._shapes: list[Any] = []

    def load(self, number: int, packed: bytes, name: str, keys: Groups, batch: Any, arrays: Any) -> None:
        model = unpack(packed, name, _tensors(batch))
        weighing_as_tensorflow(model, batch)()
        pairs = list(zip(_flat(keys), _flat(variable_groups(model, name)), strict=True))
        self._types |= {key: variable.dtype for key, variable in pairs}
        self._put(arrays)
        # Normalization and its like compute with constants, which they take from their variables only here.
        key_of = {id(variable): key for key, variable in pairs}
        for layer in model._flatten_layers():
            if hasattr(layer, "finalize_state"):
                for variable in layer.variables:
                    variable.assign(self._values[key_of[id(variable)]])
                layer.finalize_state()
        self._steps[number] = _Step(model, name, keys)

    def step(self, number: int, batch: Any, arrays: Mapping[int, np.ndarray], keep: bool) -> Any:
        self._put(arrays)
        step, values = self._steps[number], self._values
        before = [[values[key] for key in group] for group in step.keys]
        outputs, state = self._computed(lambda: step.run(before, _tensors(batch)), batch)
        if keep:
            values.update(zip(_flat(step.keys), _flat(state), strict=True))
        return _arrays(outputs)

    def trial(self, number: int, batch: Any, arrays: Sequence[np.ndarray]) -> Any:
        """The outputs, the gradients and the state after one step from `arrays`. Nothing of it is kept."""
        step, given = self._steps[number], iter(arrays)
        before = [[self._tensor(key, next(given)) for key in group] for group in step.keys]
        (outputs, own), state = self._computed(lambda: step.trial(before, _tensors(batch)), batch)
        return _arrays((outputs, own, list(_flat(state))))

    def get(self, key: int) -> np.ndarray:
        return keras.ops.convert_to_numpy(self._values[key])

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._steps.pop(key, None)
            self._values.pop(key, None)
            self._types.pop(key, None)

    def _computed(self, step: Callable[[], Any], batch: Any) -> Any:
        # On Metal, freed buffers are cached until most of the RAM is spent, and serve only their own size.
        # With batches of varying length that would pass for a leak.
        if (shapes := [np.shape(array) for array in keras.tree.flatten(batch)]) != self._shapes:
            self._shapes = shapes
            mx.clear_cache()
        try:
            return step()
        except RuntimeError as error:
            if "Resource limit" not in str(error):
                raise
        # Metal allows only so many buffers, and each shape's trace keeps some. A step has no state to undo.
        for each in self._steps.values():
            each.compile()
        gc.collect()
        mx.clear_cache()
        return step()

    def _put(self, arrays: Mapping[int, np.ndarray]) -> None:
        self._values.update((key, self._tensor(key, array)) for key, array in arrays.items())

    def _tensor(self, key: int, array: np.ndarray) -> Any:
        # Each back end has its own types for seeds and counters.
        return keras.ops.convert_to_tensor(array.astype(self._types[key], copy=False))


def _flat(groups: Groups) -> Iterable[Any]:
    return itertools.chain.from_iterable(groups)


def _tensors(arrays: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_tensor, arrays, none_is_leaf=False)


def _arrays(tensors: Any) -> Any:
    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors, none_is_leaf=False)
