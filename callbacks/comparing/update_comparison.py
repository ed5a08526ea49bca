"""Makes one optimizer update on both devices, on copies of a few weights, from the same gradients."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.callbacks.comparing.passes import assign_all, trainable
from macml.callbacks.detectors.parity import Excess, update_excess
from macml.callbacks.keras_compat import (
    build_optimizer,
    new_weight,
    optimizer_like,
    optimizer_state,
    tf_variable,
    uses_xla,
)
from macml.callbacks.twin import CPU

_MOST_ELEMENTS = 1 << 20


class UpdateComparison:
    """Every weight goes through the same kernels, so one of each rank stands for them all."""

    def __init__(self, model: keras.Model, gradients: Mapping[int, np.ndarray]) -> None:
        weights = trainable(model)
        # Of each rank, the largest that is not huge, and one on the GPU if there is any.
        ranked = sorted(gradients, key=lambda i: ("GPU" in weights[i].device, _appeal(gradients[i].size)))
        self._weights = {i: weights[i] for i in {gradients[i].ndim: i for i in ranked}.values()}
        chosen = list(self._weights.values())
        with tf.device(CPU):
            self._cpu = _Side(optimizer_like(model.optimizer, xla=False), chosen, CPU, xla=False)
        self._gpu = _Side(optimizer_like(model.optimizer, xla=True), chosen, None, uses_xla(model))
        self.cold_seconds = 0.0

    def judge(self, gradients: Mapping[int, np.ndarray]) -> list[Excess]:
        """The weights' indices are the names in the result."""
        before = [weight.numpy() for weight in self._weights.values()]
        given = [
            np.nan_to_num(gradients[i]).astype(w.dtype) for i, w in zip(self._weights, before, strict=True)
        ]
        moments = [variable.numpy() for variable in self._cpu.moments]
        started = time.monotonic()
        with tf.device(CPU):
            cpu = self._cpu.update(before, moments, given)
        gpu = self._gpu.update(before, moments, given)
        self.cold_seconds = self.cold_seconds or time.monotonic() - started
        rows = zip(self._weights, before, gpu, cpu, strict=True)
        return [update_excess(str(index), *map(np.asarray, values)) for index, *values in rows]


class _Side:
    def __init__(self, optimizer: Any, originals: list[tf.Variable], device: str | None, xla: bool) -> None:
        weights = []
        for index, original in enumerate(originals):
            with tf.device(device or original.device):
                weights.append(new_weight(original.numpy(), f"parity_{index}"))
        build_optimizer(optimizer, weights)
        self._weights = [tf_variable(weight) for weight in weights]
        self.moments = [tf_variable(variable) for variable in optimizer_state(optimizer)]

        def parity_update(gradients: list[tf.Tensor]) -> None:
            optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

        function = tf.function(parity_update, autograph=False, jit_compile=xla or None)
        self._apply = function.get_concrete_function([tf.TensorSpec(w.shape, w.dtype) for w in originals])

    def update(self, weights: list[Any], moments: list[Any], gradients: list[Any]) -> list[Any]:
        assign_all(zip(self._weights + self.moments, weights + moments, strict=True))
        self._apply([tf.constant(gradient) for gradient in gradients])
        return [weight.numpy() for weight in self._weights]


def _appeal(size: int) -> int:
    return size if size <= _MOST_ELEMENTS else -size
