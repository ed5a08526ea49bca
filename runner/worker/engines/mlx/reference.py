"""A model's step on TensorFlow's CPU, made comparable with the child's: fixed draws, and dense gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.patching import patched
from macml.runner.worker.engines.mlx.fixed_draws import fixed_draws


class Reference:
    def __init__(self, model: keras.Model, name: str) -> None:
        self._model, self._name = model, name
        # For one shape each, since the fixed draws are laid out as the step is traced.
        self._traced = functools.lru_cache(maxsize=4)(self._trace)
        self.draws: set[str] = set()
        self.has_sparse_gradients = False

    def function_for(self, batch: Any) -> Any:
        """The first trace makes the variables that the model still lacks, and raises the user's own errors."""
        self._batch = batch = as_tensors(batch)
        return self._traced(repr(tf.nest.map_structure(_spec, batch)))

    def run(self, batch: Any, variables: Sequence[tf.Variable], state: Sequence[np.ndarray]) -> Any:
        """The outputs, the gradients and the state after one step from `state`, which it leaves in `variables`."""
        function = self.function_for(batch)
        write(variables, state)
        outputs, gradients = keras.tree.map_structure(
            np.asarray, function(as_tensors(batch)), none_is_leaf=False
        )
        return outputs, gradients, read(variables)

    def _trace(self, signature: str) -> Any:
        model, name = self._model, self._name
        if not all(layer.built for layer in model._flatten_layers()):
            # First weights are random too, and those must not come from the table.
            tf.function(getattr(model, f"{name}_step")).get_concrete_function(self._batch)

        def on_batch(batch: Any) -> Any:
            gradients: list[tf.Tensor] = []

            def apply(pairs: Iterable[tuple[Any, Any]]) -> None:
                sparse, weights = zip(*pairs, strict=True)
                self.has_sparse_gradients |= any(isinstance(g, tf.IndexedSlices) for g in sparse)
                dense = [None if g is None else tf.convert_to_tensor(g) for g in sparse]
                gradients[:] = [
                    tf.zeros_like(w) if g is None else g for g, w in zip(dense, weights, strict=True)
                ]
                model.optimizer.apply(dense, weights)

            with patched(model.optimizer if name == "train" else self, apply_gradients=apply):
                return getattr(model, f"{name}_step")(batch), gradients

        with fixed_draws() as draws:
            function = tf.function(on_batch).get_concrete_function(self._batch)
        self.draws |= draws
        return function


def read(variables: Sequence[tf.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def write(variables: Sequence[tf.Variable], state: Sequence[np.ndarray]) -> None:
    for variable, array in zip(variables, state, strict=True):
        variable.assign(array)


def as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(tf.convert_to_tensor, batch, none_is_leaf=False)


def _spec(tensor: tf.Tensor | None) -> Any:
    return None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype)
