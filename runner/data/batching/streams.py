"""Wraps a user's own tf.data.Dataset, PyDataset or generator as `Batches`.

Such a source keeps its own position and may draw its own random numbers, so a restart can only skip the
batches that are done, which may not be exact. Looking at a source, to learn its shapes or to take a sample,
should not change what training later gets from it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from macml.runner.data.batching.array_batches import lists_as_tuples
from macml.runner.data.batching.batches import Batch, Batches, RanOut
from macml.runner.errors import BadInput

PEEKED = 8
"""Batches that are read ahead to learn which axes vary."""


def as_batch(item: Any) -> Batch:
    """Return what a stream yielded as a tuple of one to three nests of arrays.

    They are copies, since a generator may fill the same buffer again.
    """
    parts = tuple(item) if isinstance(item, tuple | list) else (item,)
    while len(parts) > 1 and parts[-1] is None:
        parts = parts[:-1]
    if not 1 <= len(parts) <= 3:
        raise BadInput(
            f"A batch must be (x,), (x, y) or (x, y, sample_weight), but one has {len(parts)} parts."
        )
    return tuple(map(as_arrays, parts))


def as_arrays(nest: Any, copy: bool = True) -> Any:
    """Convert a nest to NumPy arrays as Keras does: a list of plain numbers is one array, and float64 becomes float32."""
    if isinstance(nest, dict):
        return {key: as_arrays(value, copy) for key, value in nest.items()}
    if (
        isinstance(nest, list | tuple)
        and nest
        and all(isinstance(p, dict) or (np.ndim(p) and hasattr(p, "shape")) for p in nest)
    ):
        return tuple(as_arrays(part, copy) for part in nest)
    if isinstance(nest, tf.RaggedTensor | tf.SparseTensor) or (isinstance(nest, np.memmap) and not copy):
        return nest
    array = np.array(nest) if copy else np.asarray(nest)
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        return array.astype(np.float32)
    if array.dtype.kind in "US":
        return array.astype(object)
    return array.astype(tf.keras.backend.floatx()) if array.dtype == np.float64 else array


def _common_spec(batches: list[Batch]) -> Any:
    """Return the tensor specs that fit all these batches, with None for each axis that varies."""

    def common(*arrays: Any) -> tf.TypeSpec:
        """Return the tensor spec that fits the same array of every batch."""
        if not isinstance(arrays[0], np.ndarray):
            return tf.type_spec_from_value(arrays[0])._unbatch()._batch(None)
        if len({array.ndim for array in arrays}) > 1 or not arrays[0].ndim:
            raise BadInput(
                f"Each part of a batch needs a batch axis and one rank, not {[a.shape for a in arrays]}."
            )
        axes = zip(*(array.shape for array in arrays), strict=True)
        sizes = [seen[0] if len(set(seen)) == 1 else None for seen in axes]
        return tf.TensorSpec([None, *sizes[1:]], tf.string if arrays[0].dtype == object else arrays[0].dtype)

    if not batches:
        raise BadInput("The data yields no batches.")
    return tf.nest.map_structure(common, *batches)


def _has_varying_shape(spec: Any) -> bool:
    """Return whether any tensor of a spec has an unknown size apart from the batch axis."""
    return any(part.shape.rank is None or None in part.shape[1:].as_list() for part in tf.nest.flatten(spec))


def _batch_length(batch: Batch) -> int | None:
    """Return the number of examples in a batch, or None if it has no batch axis."""
    first = tf.nest.flatten(batch)[0]
    return first.shape[0] if len(first.shape) else None


class DatasetBatches(Batches):
    """A finite tf.data.Dataset, read through once an epoch."""

    exact = False

    def __init__(self, source: tf.data.Dataset) -> None:
        """Wrap a dataset, and read its length and batch size where it knows them."""
        self._source = source if isinstance(source.element_spec, tuple) else source.map(lambda x: (x,))
        count = int(source.cardinality())
        self.steps = count if count >= 0 else None
        self.examples = None
        self.varying_shapes = _has_varying_shape(source.element_spec)
        self._sample: list[Batch] = []
        self.batch_size = declared_batch_size(source)

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the user's dataset without its first `start` batches."""
        return self._source.skip(start) if start else self._source

    def sample(self, count: int) -> list[Batch]:
        """Return the first `count` batches as arrays, from a copy of the dataset so that its shuffling is left alone."""
        if len(self._sample) < count:
            self._sample = [as_batch(item) for item in _independent_copy(self._source).take(count)]
        return self._sample[:count]


def _independent_copy(source: tf.data.Dataset) -> tf.data.Dataset:
    """Return a copy of a dataset with shuffle counters of its own, so that a look at it leaves the epochs'
    orders alone.
    """
    if not _shuffles(source):
        return source
    try:
        ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
        graph = tf.compat.v1.GraphDef.FromString(
            source._as_serialized_graph(external_state_policy=ignore).numpy()
        )
        for node in [node for node in graph.node if node.op == "ShuffleDatasetV3"]:
            node.input[4] = graph.node.add(name=f"{node.name}/own_counter", op="DummySeedGenerator").name
        with tf.device("/CPU:0"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        return tf.data.experimental.from_variant(variant, source.element_spec)
    except (tf.errors.OpError, ValueError):
        return source  # It holds more than a graph can, so the look costs one shuffle.


def _shuffles(source: tf.data.Dataset) -> bool:
    """Return whether a dataset, or any that feeds it, shuffles."""
    return hasattr(source, "_reshuffle_each_iteration") or any(map(_shuffles, source._inputs()))


def declared_batch_size(source: tf.data.Dataset) -> int | None:
    """Return the size that a dataset's `batch` was called with, or None if it was not called."""
    while not hasattr(source, "_batch_size") and len(inputs := source._inputs()) == 1:
        source = inputs[0]
    return int(source._batch_size) if hasattr(source, "_batch_size") else None


class _FromPython(Batches):
    """Batches that Python code makes one at a time."""

    exact = False
    examples = None

    def _learn_shapes(self, first: list[Batch], spec: Any) -> None:
        """Set the tensor specs, the batch size and whether shapes vary, from the first batches or a given spec."""
        self._spec = _common_spec(first) if spec is None else spec
        self.varying_shapes = _has_varying_shape(self._spec)
        self.batch_size = _batch_length(first[0])

    def _as_dataset(self, produce: Callable[[], Iterator[Batch]], start: int) -> tf.data.Dataset:
        """Wrap the generator `produce` as a prefetched dataset that checks each batch's shape and keeps its errors."""

        def checked() -> Iterator[Batch]:
            """Yield each batch, raise BadInput if its shape is new, and keep any exception in `failure`."""
            try:
                for batch in produce():
                    for spec, array in zip(tf.nest.flatten(self._spec), tf.nest.flatten(batch), strict=True):
                        if not spec.shape.is_compatible_with(array.shape):
                            raise BadInput(
                                f"A batch has the shape {array.shape}, but the first {PEEKED} all had {spec.shape}. "
                                "Vary the shapes from the start, or return a tf.data.Dataset with None in its shapes."
                            )
                    yield batch
            except Exception as error:
                self.failure = error
                raise

        dataset = tf.data.Dataset.from_generator(checked, output_signature=self._spec)
        if self.steps is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(max(0, self.steps - start)))
        return dataset.prefetch(1)


class IndexedBatches(_FromPython):
    """A PyDataset or Sequence. Its batches can be reached directly, so nothing is read to be skipped."""

    def __init__(self, source: Any, count: int, steps: int | None, shuffle: bool, seed: int) -> None:
        """Wrap a source of `count` batches, and learn their shapes from a few of them."""
        self._source = source
        self._count = count
        self._shuffle = shuffle
        self._seed = seed
        self.steps = min(count, steps or count)
        self._epochs_ended = 0
        spread = np.linspace(0, count - 1, min(count, PEEKED)).astype(int)
        self._learn_shapes([as_batch(source[int(index)]) for index in spread], None)

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the PyDataset's batches for one epoch, in that epoch's order, from index `start` on."""

        def produce() -> Iterator[Batch]:
            """Yield the epoch's batches, and call the source's own epoch hooks as Keras would."""
            while self._epochs_ended < epoch:  # Brings a source that shuffles itself up to date.
                self._end_epoch()
            getattr(self._source, "on_epoch_begin", lambda: None)()
            order = np.arange(self._count)
            if self._shuffle:
                np.random.default_rng([self._seed, epoch]).shuffle(order)
            chosen = order[start : self.steps].tolist()
            for index in chosen:
                batch = as_batch(self._source[index])
                if index == chosen[-1]:
                    self._end_epoch()  # Now, since Keras never asks for a batch past the last.
                yield batch

        return self._as_dataset(produce, start)

    def _end_epoch(self) -> None:
        """Count an epoch as ended, and call the source's `on_epoch_end` if it has one."""
        self._epochs_ended += 1
        getattr(self._source, "on_epoch_end", lambda: None)()

    def sample(self, count: int) -> list[Batch]:
        """Return the source's first `count` batches as arrays."""
        return [as_batch(self._source[index]) for index in range(min(count, self._count))]


class IteratedBatches(_FromPython):
    """An iterator, or a function that makes one. With `steps`, each epoch goes on where the last one ended."""

    def __init__(self, source: Any, steps: int | None, spec: Any = None) -> None:
        """Start the iterator, and read its first batches ahead to learn their shapes."""
        self._reopen = source if callable(source) else None
        self._iterator = iter(source() if callable(source) else source)
        self.steps = steps
        self._position = 0
        self._first = [as_batch(item) for item in itertools.islice(self._iterator, PEEKED)]
        self._ahead = deque(self._first)
        if not self._first:
            raise BadInput("The data yields no batches.")
        self._learn_shapes(self._first, spec and lists_as_tuples(spec))

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        """Return the iterator's batches for one epoch, skipping or starting again to reach index `start`."""

        def produce() -> Iterator[Batch]:
            """Move the iterator to the epoch's starting place, and yield its batches.

            Raise RanOut if there are too few.
            """
            wanted = epoch * (self.steps or 0) + start
            if self._reopen is not None and self._position > wanted:
                self._rewind()
                self._position = 0
            while self._position < wanted and self._next() is not None:
                pass
            served = start
            while served != self.steps and (batch := self._next()) is not None:
                served += 1
                yield batch
            if not served or (self.steps is not None and served < self.steps):
                raise RanOut(
                    "The generator ran out of batches. Make it endless and give the steps of an epoch, or pass the "
                    "function that makes it, so that each epoch can call it again."
                )

        return self._as_dataset(produce, start)

    def _rewind(self) -> None:
        """Start the iterator again by calling the function that makes it, and drop the batches read ahead."""
        assert self._reopen is not None
        self._ahead.clear()
        self._iterator = iter(self._reopen())

    def _next(self) -> Batch | None:
        """Return the next batch, or None at the end.

        With fixed `steps`, an ended iterator is first started again if it can be.
        """
        if not self._ahead:
            item = next(self._iterator, None)
            if item is None and self.steps is not None and self._reopen is not None:
                self._rewind()
                item = next(self._iterator, None)
            if item is None:
                return None
            self._ahead.append(as_batch(item))
        self._position += 1
        return self._ahead.popleft()

    def sample(self, count: int) -> list[Batch]:
        """Return up to `count` of the batches that were read ahead at the start."""
        return self._first[:count]
