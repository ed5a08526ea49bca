"""Many steps in one graph call, with the batches gathered inside it. A small model's step is mostly Python.

Unlike `steps_per_execution`, the count is an argument. So a burst can end on the logging grid and last a
twentieth of a second, while the graph, and with it every bit of the result, stays the same.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.records.job import Settings

HOST = "/CPU:0"
_BATCH_HOOKS = [f"on_{kind}batch_{edge}" for kind in ("", "train_", "test_") for edge in ("begin", "end")]
_LOOP_METHODS = ("train_step", "test_step", "make_train_function", "make_test_function")


def acts_on_batches(callback: keras.callbacks.Callback) -> bool:
    return any(
        hook in vars(callback) or getattr(type(callback), hook) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


def suits(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Whether nothing of the user's could tell bursts from Keras's own loop."""
    own_loop = any(keras_compat.has_own(model, method) for method in _LOOP_METHODS)
    return not (model.run_eagerly or own_loop or any(map(acts_on_batches, callbacks)))


def on_the_host(numbers: Any) -> tf.Tensor:
    with tf.device(HOST):
        return tf.constant(numbers, tf.int64)


def bursts_of(
    model: keras.Model, batches: Batches | None, *, training: bool, kind: Callable[..., Bursts] | None = None
) -> Bursts | None:
    if not (isinstance(batches, ArrayBatches) and batches.is_in_graph):
        return None
    try:
        return (kind or Bursts)(model, batches, training)
    except Exception:  # Keras's own loop takes over, and raises it again if it is the user's.
        return None


class Bursts:
    SECONDS = 0.05

    def __init__(self, model: keras.Model, batches: ArrayBatches, training: bool) -> None:
        self._batches, self._epoch = batches, -1
        self._seconds_per_step = self.SECONDS
        self._cut = batches.cut.get_concrete_function()
        spec = tf.nest.map_structure(self._spec_of, self._cut.structured_outputs)

        # By name: TensorFlow cannot quote the user's line from inside a lambda.
        def on_batch(batch: Any) -> Any:
            return model.train_step(batch) if training else model.test_step(batch)

        xla = keras_compat.uses_xla(model)
        self._step = tf.function(on_batch, input_signature=[spec], jit_compile=xla)
        self._graph = self._step.get_concrete_function()
        self._run = tf.function(self._loop, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.int64), tf.TensorSpec([3], tf.int64)
        )

    def _spec_of(self, tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec.from_tensor(tensor)

    def _loop(self, order: tf.Tensor, place: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns a mark of how far it came, and the logs."""
        epoch, first, end = tf.unstack(place)

        def goes_on(index: tf.Tensor, logs: dict[str, tf.Tensor]) -> tf.Tensor:
            # So that a loss that is no longer a number is met at its very step.
            return (index < end) & tf.math.is_finite(logs.get("loss", 0.0))

        def one_step(index: tf.Tensor, logs: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            return index + 1, self._graph(self._cut(order, epoch, index))

        index, logs = tf.while_loop(goes_on, one_step, (first, self._no_logs()), parallel_iterations=1)
        return index - first, logs

    def _steps_made(self, mark: tf.Tensor, asked: int, logs: dict[str, Any]) -> int:
        return int(mark.numpy())

    def _no_logs(self) -> dict[str, tf.Tensor]:
        return tf.nest.map_structure(
            lambda log: tf.zeros(log.shape, log.dtype), self._graph.structured_outputs
        )

    def next_count(self, settings: Settings) -> int:
        every, hang = settings.checkpoint.every_seconds, settings.monitor.hang_seconds
        count = min(self.SECONDS, math.inf if every is None else every) / self._seconds_per_step
        # A limit on a step's silence must not be met by a burst of steps that are each well within it.
        return max(1, int(min(count, math.inf if hang is None else hang / 10)))

    def run(self, epoch: int, first: int, count: int) -> tuple[int, dict[str, Any]]:
        """Up to `count` steps from batch `first` on. Returns how many were made, and the running metrics."""
        order, began = self._order_of(epoch), time.monotonic()
        end = min(first + count, self._batches.steps)
        try:
            mark, tensors = self._run(order, on_the_host([epoch, first, end]))
            logs = {n: t.numpy() if t.shape.rank else float(t.numpy()) for n, t in sorted(tensors.items())}
        except tf.errors.OpError as error:
            raise self._outside_the_loop(epoch, range(first, end)) or error from None
        done = self._steps_made(mark, end - first, logs)
        self._seconds_per_step = (time.monotonic() - began) / done
        return done, logs

    def _order_of(self, epoch: int) -> tf.Tensor:
        if epoch != self._epoch:
            self._epoch, self._order = epoch, on_the_host(self._batches.order(epoch))
        return self._order

    def _outside_the_loop(self, epoch: int, indices: range) -> Exception | None:
        """The same error from a single step, where TensorFlow can still name the user's own line."""
        try:
            for index in indices:
                self._step(self._batches.cut(self._order, epoch, index))
        except tf.errors.OpError as error:
            return error
        return None
