"""The one shape in which data reaches `guarded_fit` and `guarded_predict`."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from macml.runner.errors import BadInput

if TYPE_CHECKING:
    import tensorflow as tf

Batch = tuple[Any, ...]
"""`(x,)`, `(x, y)` or `(x, y, sample_weight)`, each an array or a nest of arrays."""


class Batches(abc.ABC):
    """One split of the data, already cut into batches."""

    steps: int | None
    """Batches in an epoch, if known."""
    examples: int | None
    batch_size: int | None
    exact: bool = True
    """Whether a batch depends on nothing but the seed, the epoch and its index."""
    varying_shapes: bool = False
    """Whether batches differ in more than the length of the last one."""
    failure: Exception | None = None
    """What Python code raised while it made a batch. tf.data wraps that in an op error, so raise this instead."""

    @abc.abstractmethod
    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the batches of one epoch from index `start` on: finite, and of known cardinality if `steps` is.

        It is called once an epoch, so it must be cheap, and every result has the same `element_spec`.
        """

    @abc.abstractmethod
    def sample(self, count: int) -> list[Batch]:
        """Return up to `count` different batches as NumPy arrays, without disturbing what `dataset` yields."""

    def mapped(self, change: Callable[[Batch], Batch]) -> Batches:
        """Return the same batches, with the TensorFlow ops of `change` applied to each."""
        return _Mapped(self, change)


class _Mapped(Batches):
    """Other batches, with a function applied to each."""

    def __init__(self, inner: Batches, change: Callable[[Batch], Batch]) -> None:
        """Wrap `inner` with the function `change`, and take over its sizes."""
        self._inner = inner
        self._change = change
        self.steps = inner.steps
        self.examples = inner.examples
        self.batch_size = inner.batch_size
        self.exact = inner.exact
        self.varying_shapes = inner.varying_shapes

    @property
    def failure(self) -> Exception | None:  # type: ignore[override]
        """Return what the inner source's Python code raised, if anything."""
        return self._inner.failure

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the inner source's batches of one epoch, with the change applied to each."""
        import tensorflow as tf

        change = tf.autograph.experimental.do_not_convert(lambda *batch: self._change(batch))
        return self._inner.dataset(epoch, start).map(change)

    def sample(self, count: int) -> list[Batch]:
        """Return a sample of the inner source's batches as NumPy arrays, with the change applied on the CPU."""
        import numpy as np
        import tensorflow as tf

        with tf.device("/CPU:0"):
            tensors = tf.nest.map_structure(tf.constant, self._inner.sample(count))
            return tf.nest.map_structure(np.asarray, [self._change(batch) for batch in tensors])


class RanOut(BadInput):
    """A generator has ended before the training."""


@contextlib.contextmanager
def raising_source_errors(batches: Batches) -> Iterator[None]:
    """Within the block, raise what the source's Python code raised in place of the op error that tf.data makes of it."""
    try:
        yield
    except Exception:
        if batches.failure is None:
            raise
        raise batches.failure from None
