"""Batches of arrays, as a pure function of the seed, the epoch and the batch's index.

A run must be able to go on at any batch and end on the same bits. So nothing here keeps a position: an
epoch's order comes from the seed and the epoch, and each batch's augmentation from the seed and the step. Any
transform must use stateless random ops with the seed that it is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from macml.runner.data.batching.batches import Batch, Batches
from macml.runner.data.source import Request
from macml.runner.data.splits import Split

if TYPE_CHECKING:
    import tensorflow as tf

Transform = Callable[[Batch, "tf.Tensor"], Batch]
"""TensorFlow ops on one batch. The second argument seeds stateless random ops."""


class ArrayBatches(Batches):
    """Batches that are gathered from arrays, in an order that depends only on the seed and the epoch.

    `columns` is `(x,)`, `(x, y)` or `(x, y, weight)`, each a column or a nest of them.

    A NumPy array is gathered inside the graph. So is a column with an `in_graph()` of its own. Anything else
    with a `shape`, a `dtype` and indexing by an array of rows is read by Python, a batch at a time.
    """

    steps: int
    examples: int
    batch_size: int

    def __init__(
        self,
        columns: tuple[Any, ...],
        rows: np.ndarray,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = False,
        transforms: tuple[Transform, ...] = (),
        steps: int | None = None,
    ) -> None:
        """Describe the batches over these rows of `columns`, with at most `steps` in an epoch."""
        self.columns = columns
        self.rows = rows
        self.transforms = transforms
        self.seed = seed
        self.shuffle = shuffle
        self.batch_size = batch_size
        self.examples = min(len(rows), batch_size * (steps or len(rows)))
        self.steps = math.ceil(self.examples / batch_size)

    def mapped(self, change: Callable[[Batch], Batch]) -> ArrayBatches:
        """Return the same batches, with `change` applied to each after the other transforms."""
        transforms = (*self.transforms, lambda batch, seed: change(batch))
        return ArrayBatches(
            self.columns,
            self.rows,
            self.batch_size,
            seed=self.seed,
            shuffle=self.shuffle,
            transforms=transforms,
            steps=self.steps,
        )

    def order(self, epoch: int) -> np.ndarray:
        """Return the row numbers in the order of this epoch, shuffled by the seed if that is asked."""
        return np.random.default_rng([self.seed, epoch]).permutation(self.rows) if self.shuffle else self.rows

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the batches of one epoch, from index `start` on, as a prefetched dataset."""
        import tensorflow as tf

        batch = self.cut
        with tf.device("/CPU:0"):
            order = tf.constant(self.order(epoch), tf.int64)
            number = tf.constant(epoch, tf.int64)
            cut = tf.autograph.experimental.do_not_convert(lambda index: batch(order, number, index))
            dataset = tf.data.Dataset.range(start, self.steps).map(cut).prefetch(2)
            # Rewriting so small a pipeline gains nothing, and would be paid for in every epoch.
            options = tf.data.Options()
            options.autotune.enabled = False
            options.experimental_optimization.apply_default_optimizations = False
            return dataset.with_options(options)

    def sample(self, count: int) -> list[Batch]:
        """Return the first `count` batches of epoch 0 as NumPy arrays."""
        return list(self.dataset(0).take(count).as_numpy_iterator())

    @property
    def is_in_graph(self) -> bool:
        """Return whether every column can be gathered inside a graph, with no call to Python."""
        import tensorflow as tf

        return all(isinstance(c, np.ndarray) or hasattr(c, "in_graph") for c in tf.nest.flatten(self.columns))

    @cached_property
    def cut(self) -> Any:
        """Return the graph function `(order, epoch, index) -> batch`, which gathers and transforms one batch."""
        import tensorflow as tf

        with tf.device("/CPU:0"):
            readers = [_row_gatherer(column) for column in tf.nest.flatten(self.columns)]

        def batch(order: tf.Tensor, epoch: tf.Tensor, index: tf.Tensor) -> Batch:
            """Gather the rows of batch `index` on the CPU, and apply the transforms with that step's seed."""
            with tf.device("/CPU:0"):
                rows = order[index * self.batch_size : (index + 1) * self.batch_size]
                result = tf.nest.pack_sequence_as(self.columns, [read(rows) for read in readers])
                seed = tf.stack([tf.constant(self.seed, tf.int64), epoch * self.steps + index])
                for transform in self.transforms:
                    result = transform(result, seed)
                return lists_as_tuples(result)

        number = tf.TensorSpec([], tf.int64)
        return tf.function(
            batch, input_signature=[tf.TensorSpec([None], tf.int64), number, number], autograph=False
        )


def _row_gatherer(column: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return a TensorFlow function that gathers the given rows of a column, inside the graph where it can."""
    import tensorflow as tf

    if hasattr(column, "in_graph"):
        return column.in_graph()
    if isinstance(column, np.ndarray):
        # An eager tensor is captured by reference, so the 2 GB limit on a graph does not apply.
        values = tf.constant(column)
        return lambda rows: tf.gather(values, rows)
    dtype = tf.as_dtype(column.dtype)
    shape = (None, *column.shape[1:])
    return lambda rows: tf.ensure_shape(
        tf.numpy_function(lambda chosen: column[chosen], [rows], dtype), shape
    )


def lists_as_tuples(nest: Any) -> Any:
    """Replace every list in a nest with a tuple, since tf.data would stack a list into one tensor."""
    if isinstance(nest, dict):
        return {key: lists_as_tuples(value) for key, value in nest.items()}
    return tuple(map(lists_as_tuples, nest)) if isinstance(nest, list | tuple) else nest


def batches_of_parts(
    columns: tuple[Any, ...],
    parts: Split,
    request: Request,
    given: dict[str, tuple[tuple[Any, ...], np.ndarray]] | None = None,
    transforms: tuple[Transform, ...] = (),
    augment: tuple[Transform, ...] = (),
) -> tuple[ArrayBatches, ArrayBatches | None, ArrayBatches | None]:
    """Return the training, validation and test batches of a split.

    `given` has the columns and rows of a source's own parts.
    """

    def held_out(name: str) -> ArrayBatches | None:
        """Return the unshuffled batches of the validation or test part, or None if it has no rows."""
        own = columns
        rows = getattr(parts, name)
        if not len(rows):
            own, rows = (given or {}).get(name, (own, rows))
        return ArrayBatches(own, rows, request.batch_size, transforms=transforms) if len(rows) else None

    train = ArrayBatches(
        columns,
        parts.train,
        request.batch_size,
        seed=request.seed,
        shuffle=True,
        transforms=augment + transforms,
    )
    return train, held_out("validation"), held_out("test")
