"""A user's own tf.data.Dataset, PyDataset or generator. These continue by skipping, which may not be exact."""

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
    """Copies, since a generator may fill the same buffer again."""
    parts = tuple(item) if isinstance(item, tuple | list) else (item,)
    while len(parts) > 1 and parts[-1] is None:
        parts = parts[:-1]
    if not 1 <= len(parts) <= 3:
        raise BadInput(
            f"A batch must be (x,), (x, y) or (x, y, sample_weight), but one has {len(parts)} parts."
        )
    return tuple(map(as_arrays, parts))


def as_arrays(nest: Any, copy: bool = True) -> Any:
    """A nest of arrays, in which a list of plain numbers is one array and float64 is float32, as in Keras."""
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


def _spec(batches: list[Batch]) -> Any:
    def common(*arrays: Any) -> tf.TypeSpec:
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


def _varies(spec: Any) -> bool:
    return any(part.shape.rank is None or None in part.shape[1:].as_list() for part in tf.nest.flatten(spec))


def _size(batch: Batch) -> int | None:
    first = tf.nest.flatten(batch)[0]
    return first.shape[0] if len(first.shape) else None


class DatasetBatches(Batches):
    """A finite tf.data.Dataset, read through once an epoch."""

    exact = False

    def __init__(self, source: tf.data.Dataset) -> None:
        self._source = source if isinstance(source.element_spec, tuple) else source.map(lambda x: (x,))
        count = int(source.cardinality())
        self.steps, self.examples = count if count >= 0 else None, None
        self.varying_shapes = _varies(source.element_spec)
        self._sample: list[Batch] = []
        self.batch_size = declared_batch_size(source)

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        return self._source.skip(start) if start else self._source

    def sample(self, count: int) -> list[Batch]:
        if len(self._sample) < count:
            self._sample = [as_batch(item) for item in _twin(self._source).take(count)]
        return self._sample[:count]


def _twin(source: tf.data.Dataset) -> tf.data.Dataset:
    """A copy with shuffle counters of its own, so that a look at it leaves the epochs' orders alone."""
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
    return hasattr(source, "_reshuffle_each_iteration") or any(map(_shuffles, source._inputs()))


def declared_batch_size(source: tf.data.Dataset) -> int | None:
    """What `batch` was called with, if it was."""
    while not hasattr(source, "_batch_size") and len(inputs := source._inputs()) == 1:
        source = inputs[0]
    return int(source._batch_size) if hasattr(source, "_batch_size") else None


class _FromPython(Batches):
    """Batches that Python code makes one at a time."""

    exact = False
    examples = None

    def _learn(self, first: list[Batch], spec: Any) -> None:
        self._spec = _spec(first) if spec is None else spec
        self.varying_shapes = _varies(self._spec)
        self.batch_size = _size(first[0])

    def _serve(self, produce: Callable[[], Iterator[Batch]], start: int) -> tf.data.Dataset:
        def checked() -> Iterator[Batch]:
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
        self._source, self._count, self._shuffle, self._seed = source, count, shuffle, seed
        self.steps, self._epochs_ended = min(count, steps or count), 0
        spread = np.linspace(0, count - 1, min(count, PEEKED)).astype(int)
        self._learn([as_batch(source[int(index)]) for index in spread], None)

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        def produce() -> Iterator[Batch]:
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

        return self._serve(produce, start)

    def _end_epoch(self) -> None:
        self._epochs_ended += 1
        getattr(self._source, "on_epoch_end", lambda: None)()

    def sample(self, count: int) -> list[Batch]:
        return [as_batch(self._source[index]) for index in range(min(count, self._count))]


class IteratedBatches(_FromPython):
    """An iterator, or a function that makes one. With `steps`, each epoch goes on where the last one ended."""

    def __init__(self, source: Any, steps: int | None, spec: Any = None) -> None:
        self._reopen = source if callable(source) else None
        self._iterator = iter(source() if callable(source) else source)
        self.steps, self._position = steps, 0
        self._first = [as_batch(item) for item in itertools.islice(self._iterator, PEEKED)]
        self._ahead = deque(self._first)
        if not self._first:
            raise BadInput("The data yields no batches.")
        self._learn(self._first, spec and lists_as_tuples(spec))

    def dataset(self, epoch: int, start: int = 0) -> tf.data.Dataset:
        def produce() -> Iterator[Batch]:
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

        return self._serve(produce, start)

    def _rewind(self) -> None:
        assert self._reopen is not None
        self._ahead.clear()
        self._iterator = iter(self._reopen())

    def _next(self) -> Batch | None:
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
        return self._first[:count]
