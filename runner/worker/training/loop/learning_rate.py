"""Reads the learning rate for the curves. Done eagerly, that can cost as much as a small model's step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import keras
import tensorflow as tf

from macml.callbacks import keras_compat


class LearningRate:
    def __init__(self, model: keras.Model, changed_by_callbacks: bool) -> None:
        """`changed_by_callbacks` says that one of them acts between the steps of an epoch."""
        self._read: Callable[[], tf.Tensor] = lambda: keras_compat.learning_rate(model.optimizer)
        has_schedule = keras_compat.has_schedule(model.optimizer)
        self._varies = changed_by_callbacks or has_schedule or keras_compat.has_own(model, "train_step")
        if has_schedule and not model.run_eagerly:
            with contextlib.suppress(Exception):  # A user's schedule may need Python.
                self._read = tf.function(self._read, autograph=False).get_concrete_function()
        self._epoch: int | None = None
        self._value = 0.0

    def now(self, epoch: int) -> float:
        if self._varies or epoch != self._epoch:
            self._epoch, self._value = epoch, float(self._read())
        return self._value
