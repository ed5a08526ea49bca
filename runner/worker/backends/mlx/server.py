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
from macml.runner.worker.backends.mlx.fixed_draws import fixed_draws
from macml.runner.worker.backends.mlx.packing import unpack, variable_groups, weighing_as_tensorflow

Groups = Sequence[Sequence[Any]]
"""Something for each variable of a step, laid out as `variable_groups` has them."""


class _Step:
    """One model's compiled step and trial, with the keys of their variables."""

    def __init__(self, model: keras.Model, name: str, keys: Groups) -> None:
        self.model = model
        self.name = name
        self.keys = keys
        self.compile()

    def compile(self) -> None:
        """Compile the step and its trial afresh, which frees the traces so far."""
        self.run = self._compiled(getattr(self.model, f"{self.name}_step"))
        self.trial = self._compiled(self._trial)

    def _compiled(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compile `step` as Keras does the model's own, and return a function of the state and a batch."""
        model = self.model
        name = self.name
        with patched(model, **{f"{name}_step": step}):
            getattr(model, f"make_{name}_function")(force=True)
        function = getattr(model, f"{name}_function")

        def run(state: Any, data: Any) -> Any:
            """Run the compiled step on one batch, wait for its result, and refuse if Keras could not compile it."""
            result = function(tuple(state), iter([data]))
            # Uncompiled, an op of TensorFlow's would run on a copy of its input, and cut the gradient in silence.
            if not model.jit_compile:
                raise NotImplementedError("it cannot be compiled, as with a loop of unknown length")
            mx.eval(result)  # MLX is lazy, and a fault should show at its own step.
            return result

        return run

    def _trial(self, state: Any, batch: Any) -> Any:
        """Make the model's step with fixed draws, and return its gradients along with its outputs and state."""
        own = []
        optimizer = self.model.optimizer
        stock = optimizer and optimizer.stateless_apply

        def apply(moments: Any, gradients: Any, weights: Any) -> Any:
            """Keep the gradients, and pass them on to the optimizer."""
            own.extend(gradients)
            return stock(moments, gradients, weights)

        with fixed_draws(), patched(optimizer or self, stateless_apply=apply):
            outputs, state = getattr(self.model, f"{self.name}_step")(state, batch)
        return (outputs, own), state


class Server:
    """Holds the variables' values under MLX, and runs steps for the worker, which calls its methods by name."""

    def __init__(self, on_gpu: bool) -> None:
        if not on_gpu:
            mx.set_default_device(mx.Device(mx.cpu))
        self._steps: dict[int, _Step] = {}
        self._values: dict[int, Any] = {}
        """Of each variable, by the worker's key for it. Models that share a layer thus share its values."""
        self._types: dict[int, str] = {}
        self._shapes: list[Any] = []

    def load(self, number: int, packed: bytes, name: str, keys: Groups, batch: Any, arrays: Any) -> None:
        """Build a packed model, store its variables' values, and compile its step under `number`."""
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
        """Store the given values, run a step on a batch, and return its outputs.

        The new state is stored only with `keep`.
        """
        self._put(arrays)
        step = self._steps[number]
        values = self._values
        before = [[values[key] for key in group] for group in step.keys]
        outputs, state = self._computed(lambda: step.run(before, _tensors(batch)), batch)
        if keep:
            values.update(zip(_flat(step.keys), _flat(state), strict=True))
        return _arrays(outputs)

    def trial(self, number: int, batch: Any, arrays: Sequence[np.ndarray]) -> Any:
        """Return the outputs, the gradients and the state after one step from `arrays`. Nothing of it is kept."""
        step = self._steps[number]
        given = iter(arrays)
        before = [[self._tensor(key, next(given)) for key in group] for group in step.keys]
        (outputs, own), state = self._computed(lambda: step.trial(before, _tensors(batch)), batch)
        return _arrays((outputs, own, list(_flat(state))))

    def get(self, key: int) -> np.ndarray:
        """Return the current value of the variable with this key."""
        return keras.ops.convert_to_numpy(self._values[key])

    def forget(self, keys: Iterable[int]) -> None:
        """Drop the steps and the variables with these keys."""
        for key in keys:
            self._steps.pop(key, None)
            self._values.pop(key, None)
            self._types.pop(key, None)

    def _computed(self, step: Callable[[], Any], batch: Any) -> Any:
        """Call `step` and return its result, clearing MLX's cache if shapes change, and trying once more if
        Metal runs out of buffers.
        """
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
        """Store arrays as the values of the variables with these keys."""
        self._values.update((key, self._tensor(key, array)) for key, array in arrays.items())

    def _tensor(self, key: int, array: np.ndarray) -> Any:
        """Convert an array to an MLX tensor with the dtype of the variable `key`."""
        # Each back end has its own types for seeds and counters.
        return keras.ops.convert_to_tensor(array.astype(self._types[key], copy=False))


def _flat(groups: Groups) -> Iterable[Any]:
    """Chain the groups into one sequence."""
    return itertools.chain.from_iterable(groups)


def _tensors(arrays: Any) -> Any:
    """Convert a nest of arrays to MLX tensors."""
    return keras.tree.map_structure(keras.ops.convert_to_tensor, arrays, none_is_leaf=False)


def _arrays(tensors: Any) -> Any:
    """Convert a nest of MLX tensors to NumPy arrays."""
    return keras.tree.map_structure(keras.ops.convert_to_numpy, tensors, none_is_leaf=False)
