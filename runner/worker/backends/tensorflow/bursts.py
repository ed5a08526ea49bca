"""Many steps in one graph call, with the batches gathered inside it. A small model's step is mostly Python.

Unlike `steps_per_execution`, the count is an argument. So a burst can end on the logging grid and last a
twentieth of a second, while the graph, and with it every bit of the result, stays the same. On the GPU the host
never waits within a burst: nothing comes back until its end.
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
from macml.runner.records.job import Settings
from macml.runner.worker.remedies.rewrites import choose_graph
from macml.runner.worker.state.training_state import weights_are_finite

HOST = "/CPU:0"
_BATCH_HOOKS = [f"on_{kind}batch_{edge}" for kind in ("", "train_", "test_") for edge in ("begin", "end")]
_LOOP_METHODS = ("train_step", "test_step", "make_train_function", "make_test_function")


def acts_on_batches(callback: keras.callbacks.Callback) -> bool:
    """Return whether a callback overrides any hook that Keras calls before or after a batch."""
    return any(
        hook in vars(callback) or getattr(type(callback), hook) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


def can_run_in_bursts(model: keras.Model, callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Return whether nothing in the user's model or callbacks could tell bursts from Keras's own loop."""
    own_loop = any(keras_compat.has_own(model, method) for method in _LOOP_METHODS)
    return not (model.run_eagerly or own_loop or any(map(acts_on_batches, callbacks)))


def on_the_host(numbers: Any) -> tf.Tensor:
    """Return integers as an int64 tensor that lies in the CPU's memory."""
    with tf.device(HOST):
        return tf.constant(numbers, tf.int64)


class Bursts:
    """Runs many training or test steps in one graph call, and sizes each call from the time that steps have taken."""

    def __init__(
        self,
        model: keras.Model,
        batches: ArrayBatches,
        training: bool,
        beat: Callable[[int], None] | None = None,
        rows: int | None = None,
        knows_its_rows: bool = True,
    ) -> None:
        """On the GPU, `beat` hears each batch's index, and the graph is for batches of so many `rows`.

        Sums over sizes, which Metal leaves to the host, then fold away. Without `knows_its_rows`, the graph serves
        those batches but is traced for any size.
        """
        self._model = model
        self._batches = batches
        self._training = training
        self._beat = beat
        self._epoch = -1
        # Longer on the GPU, which idles while a burst's first batch is cut.
        self._seconds = self._seconds_per_step = 0.25 if beat else 0.05
        self._cut = batches.cut.get_concrete_function()
        self._spec = tf.nest.map_structure(
            lambda t: tf.TensorSpec(
                [(rows or t.shape[0]) if knows_its_rows else None, *t.shape[1:]], t.dtype
            ),
            self._cut.structured_outputs,
        )
        self._end = batches.examples // rows if rows == batches.batch_size else batches.steps

        # By name: TensorFlow cannot quote the user's line from inside a lambda.
        def on_batch(batch: Any) -> Any:
            """Run the model's training step or test step on one batch."""
            return model.train_step(batch) if training else model.test_step(batch)

        self._step = tf.function(
            on_batch, input_signature=[self._spec], jit_compile=keras_compat.uses_xla(model)
        )
        first = self.batch(0, 0 if rows in (None, batches.batch_size) else batches.steps - 1)
        tensors = [tensor for tensor in tf.nest.flatten(first) if tensor is not None]
        self.one_step = choose_graph(self._step.get_concrete_function(), tensors)
        self.loop = tf.function(self._loop, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.int64), tf.TensorSpec([3], tf.int64)
        )

    def _loop(self, order: tf.Tensor, place: tf.Tensor) -> Any:
        """Run the steps from `first` to `end` of an epoch, as `place` gives them, in one `tf.while_loop`.

        Returns the index reached, how many steps had a finite loss, and the last logs.
        """
        with tf.device(HOST):
            # What the loop carries is put on the GPU, except an int32, which TensorFlow keeps in the host's memory.
            epoch = place[0]
            (first, end) = tf.unstack(tf.cast(place[1:], tf.int32))

        def goes_on(index: tf.Tensor, sound: tf.Tensor, logs: Any) -> tf.Tensor:
            """Return whether the loop makes another step: batches remain and, on the CPU, the loss is still finite."""
            with tf.device(HOST):
                # The CPU can meet a loss that is no longer a number at its very step. The GPU would have to wait.
                return index < end if self._beat else (index < end) & tf.math.is_finite(logs.get("loss", 0.0))

        def one_step(index: tf.Tensor, sound: tf.Tensor, logs: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
            """Cut the batch at `index` and run the step.

            Return the next index, the count of finite losses and the logs.
            """
            with tf.device(HOST):
                if self._beat is not None:
                    with tf.control_dependencies([tf.numpy_function(self._beat, [index], [], stateful=True)]):
                        index = tf.identity(index)
                batch = self._cut(order, epoch, tf.cast(index, tf.int64))
                following = index + 1
                batch = tf.nest.map_structure(
                    lambda t, spec: tf.ensure_shape(t, spec.shape), batch, self._spec
                )
            logs = self.one_step(batch)
            if self._training and "loss" in logs:
                sound += tf.cast(logs["loss"] < math.inf, tf.float32)
            return following, sound, logs

        no_logs = tf.nest.map_structure(
            lambda t: tf.zeros(t.shape, t.dtype), self.one_step.structured_outputs
        )
        return tf.while_loop(goes_on, one_step, (first, tf.constant(0.0), no_logs), parallel_iterations=1)

    def next_count(self, settings: Settings) -> int:
        """Return how many steps the next burst should make, given the latest speed and the checkpoint and hang limits."""
        every = settings.checkpoint.every_seconds
        hang = settings.monitor.hang_seconds
        count = min(self._seconds, math.inf if every is None else every) / self._seconds_per_step
        # A limit on a step's silence must not be met by a burst of steps that are each well within it.
        return max(1, int(min(count, math.inf if hang is None else hang / 10)))

    def batch(self, epoch: int, index: int) -> Any:
        """Return the batch at `index` of an epoch, in that epoch's order."""
        return self._cut(self._order_of(epoch), on_the_host(epoch), on_the_host(index))

    def arguments(self, epoch: int, first: int, count: int) -> list[tf.Tensor]:
        """Return the tensors with which `loop` makes up to `count` steps of an epoch from batch `first` on."""
        return [self._order_of(epoch), on_the_host([epoch, first, min(first + count, self._end)])]

    def run(self, epoch: int, first: int, count: int) -> tuple[int, dict[str, Any]]:
        """Make up to `count` steps from batch `first` on. Return how many were made, and the running metrics."""
        began = time.monotonic()
        done = min(count, self._end - first)
        try:
            reached, sound, tensors = self.loop(*self.arguments(epoch, first, count))
            logs = {n: t.numpy() if t.shape.rank else float(t.numpy()) for n, t in sorted(tensors.items())}
        except tf.errors.OpError as error:
            raise self._outside_the_loop(epoch, range(first, first + done)) or error from None
        if not math.isfinite(
            logs.get("loss", 0.0)
        ):  # Steps after a divergence are of no use, and do not count.
            has_diverged = self._training and not weights_are_finite(self._model)
            done = min(int(reached) - first, int(sound) + 1 if has_diverged else done)
        self._seconds_per_step = (time.monotonic() - began) / done
        return done, logs

    def _order_of(self, epoch: int) -> tf.Tensor:
        """Return the order of the examples in an epoch as a tensor, which is kept until the epoch changes."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = on_the_host(self._batches.order(epoch))
        return self._order

    def _outside_the_loop(self, epoch: int, indices: range) -> Exception | None:
        """Repeat a failed burst's steps one at a time, and return the error that one raises, or None.

        In a single step, TensorFlow can still name the user's own line.
        """
        try:
            for index in indices:
                self._step(self._batches.cut(self._order, epoch, index))
        except tf.errors.OpError as error:
            return error
        return None
