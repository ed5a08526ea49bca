"""Any batches, with TensorFlow ops applied to each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batch, Batches

if TYPE_CHECKING:
    import tensorflow as tf


def mapped(batches: Batches, change: Callable[[Batch], Batch]) -> Batches:
    if isinstance(batches, ArrayBatches):
        return batches.then(lambda batch, seed: change(batch))
    return _Mapped(batches, change)


class _Mapped(Batches):
    def __init__(self, inner: Batches, change: Callable[[Batch], Batch]) -> None:
        self._inner, self._change = inner, change
        self.steps, self.examples, self.batch_size = inner.steps, inner.examples, inner.batch_size
        self.exact, self.varying_shapes = inner.exact, inner.varying_shapes

    @property
    def failure(self) -> Exception | None:  # type: ignore[override]
        return self._inner.failure

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        import tensorflow as tf

        change = tf.autograph.experimental.do_not_convert(lambda *batch: self._change(batch))
        return self._inner.dataset(epoch, start).map(change)

    def sample(self, count: int) -> list[Batch]:
        import numpy as np
        import tensorflow as tf

        with tf.device("/CPU:0"):
            tensors = tf.nest.map_structure(tf.constant, self._inner.sample(count))
            return tf.nest.map_structure(np.asarray, [self._change(batch) for batch in tensors])
