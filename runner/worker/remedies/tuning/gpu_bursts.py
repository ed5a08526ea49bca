"""Bursts in which the host never waits for the GPU: nothing comes back from it until the burst's end."""

from __future__ import annotations

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.remedies.tuning.bursts import HOST, Bursts, bursts_of, on_the_host
from macml.runner.worker.state.training_state import weights_are_finite


def bursts_under(
    guard: Guard, model: keras.Model, batches: Batches | None, *, training: bool
) -> Bursts | None:
    """Those for the device of the guard's plan."""
    kind = functools.partial(GpuBursts, guard=guard) if guard.on_gpu else Bursts
    return bursts_of(model, batches, training=training, kind=kind)


class GpuBursts(Bursts):
    # Longer than on the CPU, since the GPU idles while a burst's first batch is cut.
    SECONDS = 0.25

    def __init__(
        self, model: keras.Model, batches: ArrayBatches, training: bool, guard: Guard, rows: int | None = None
    ) -> None:
        """Its graph is for batches of so many `rows`. Sums over sizes, which Metal leaves to the host, then fold away."""
        self._guard, self._model, self._training = guard, model, training
        self._rows = rows or min(batches.batch_size, batches.examples)
        super().__init__(model, batches, training)
        self._whole, rest = divmod(batches.examples, self._rows)
        self._last = GpuBursts(model, batches, training, guard, rest) if rest and not rows else None

    def _spec_of(self, tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([self._rows, *tensor.shape[1:]], tensor.dtype)

    def run(self, epoch: int, first: int, count: int) -> tuple[int, dict[str, Any]]:
        if self._last is not None:
            if first == self._whole:
                return self._last.run(epoch, first, 1)
            count = min(count, self._whole - first)
        guard = self._guard
        with guard.graphs.unseen() as listeners:
            # A check is of the step that the loop repeats.
            batch = self._cut(self._order_of(epoch), on_the_host(epoch), on_the_host(first))
            for listener in listeners:
                listener(self._graph, [*tf.nest.flatten(batch), *self._graph.captured_inputs])
            if self._training:
                guard.batch_in_hand = batch
            self._first, self._before = first, guard.link.pulse.read()
            return super().run(epoch, first, count)

    def _beat(self, index: np.ndarray) -> None:
        """So that the watchdog hears of each step, and a crash is known by its own."""
        done = (int(index) - self._first) * self._training
        self._guard.link.pulse.beat(self._before.activity, self._before.step + done)

    def _loop(self, order: tf.Tensor, place: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        with tf.device(HOST):
            # What the loop carries is put on the GPU, except an int32, which TensorFlow keeps in the host's memory.
            epoch, (first, end) = place[0], tf.unstack(tf.cast(place[1:], tf.int32))

        def goes_on(index: tf.Tensor, sound: tf.Tensor, logs: Any) -> tf.Tensor:
            with tf.device(HOST):
                return index < end

        def one_step(index: tf.Tensor, sound: tf.Tensor, logs: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
            with tf.device(HOST):
                with tf.control_dependencies([tf.numpy_function(self._beat, [index], [], stateful=True)]):
                    index = tf.identity(index)
                batch, following = self._cut(order, epoch, tf.cast(index, tf.int64)), index + 1
                batch = tf.nest.map_structure(lambda t: tf.ensure_shape(t, self._spec_of(t).shape), batch)
            logs = self._graph(batch)
            if self._training and "loss" in logs:
                sound += tf.cast(logs["loss"] < math.inf, tf.float32)
            return following, sound, logs

        start = first, tf.constant(0.0), self._no_logs()
        return tf.while_loop(goes_on, one_step, start, parallel_iterations=1)[1:]

    def _steps_made(self, mark: tf.Tensor, asked: int, logs: dict[str, Any]) -> int:
        """`mark` counts the steps with a finite loss. Those after a divergence are of no use, and do not count."""
        is_sound = not self._training or math.isfinite(logs.get("loss", 0.0))
        return asked if is_sound or weights_are_finite(self._model) else min(asked, int(mark) + 1)
