"""Whatever `model.fit` takes, as `Batches`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.data.batching.streams import DatasetBatches, IndexedBatches, IteratedBatches, as_arrays
from macml.runner.data.disk.array_files import as_column
from macml.runner.errors import BadInput

KERAS_BATCH_SIZE = 32


def is_stream(x: Any) -> bool:
    """Return whether `x` yields batches: a dataset, a PyDataset, an iterator, or a function that makes one."""
    return isinstance(x, tf.data.Dataset | keras.utils.Sequence | Iterator) or inspect.isroutine(x)


def as_batches(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    steps: int | None = None,
) -> Batches:
    """Wrap anything that `model.fit` takes as `Batches`.

    That is arrays or nests of them, a tf.data.Dataset, a PyDataset or Sequence, a generator, or its function.
    As in Keras 3, an axis that is fixed in a generator's first batches must stay so.
    """
    if not is_stream(x):
        return _from_arrays(
            as_columns(x, y, sample_weight), batch_size or KERAS_BATCH_SIZE, shuffle, seed, steps
        )
    if y is not None or sample_weight is not None:
        raise BadInput(
            "A dataset or generator yields its own targets and weights, so pass no y or sample_weight."
        )
    if isinstance(x, tf.data.Dataset):
        count = int(x.cardinality())
        if steps is None and count == tf.data.INFINITE_CARDINALITY:
            raise BadInput(
                "The dataset repeats for ever, so give the steps of an epoch (data.steps in a config)."
            )
        if steps in (None, count):
            return DatasetBatches(x)
        spec = x.element_spec if isinstance(x.element_spec, tuple) else (x.element_spec,)
        return IteratedBatches(lambda: iter(x), steps, spec)
    if isinstance(x, keras.utils.Sequence):
        length = len(x) if hasattr(x, "__len__") else None
        length = getattr(x, "num_batches", None) if length is None else length
        if length is not None:
            return IndexedBatches(x, length, steps, shuffle, seed)
        if steps is None:
            raise BadInput(
                "The PyDataset is endless, so give the steps of an epoch (data.steps in a config)."
            )
        return IteratedBatches(lambda: map(x.__getitem__, itertools.count()), steps)
    return IteratedBatches(x, steps)


class _SparseRows:
    """A SciPy sparse matrix, made dense a batch at a time."""

    dtype = np.dtype(np.float32)

    def __init__(self, matrix: Any) -> None:
        """Keep the matrix in CSR form, whose rows are quick to take."""
        self._matrix = matrix.tocsr()
        self.shape = matrix.shape

    def __len__(self) -> int:
        """Return the number of rows."""
        return int(self.shape[0])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows of the matrix as a dense float32 array."""
        return self._matrix[rows].toarray().astype(np.float32)


def as_columns(x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Any, ...]:
    """Return `(x,)`, `(x, y)` or `(x, y, sample_weight)` as nests of arrays, and check that all have one length."""
    if y is None and sample_weight is not None:
        raise BadInput("sample_weight needs targets to weigh.")
    given = [part for part in (x, y, sample_weight) if part is not None]
    parts = tuple(
        _SparseRows(part) if hasattr(part, "tocsr") else as_arrays(part, copy=False) for part in given
    )
    columns = tf.nest.map_structure(as_column, parts)
    lengths = [part.shape[0] if len(part.shape) else 0 for part in tf.nest.flatten(columns)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise BadInput(
            f"The arrays must hold the same number of examples, and at least one. They hold {lengths}."
        )
    return tuple(columns)


def _from_arrays(
    columns: tuple[Any, ...], batch_size: int, shuffle: bool, seed: int, steps: int | None
) -> Batches:
    """Return batches of these arrays, through tf.data if any of them is ragged or sparse."""
    parts = tf.nest.flatten(columns)
    if any(isinstance(part, tf.RaggedTensor | tf.SparseTensor) for part in parts):
        source = tf.data.Dataset.from_tensor_slices(columns)
        source = source.shuffle(parts[0].shape[0], seed) if shuffle else source
        return DatasetBatches(source.batch(batch_size).take(steps or -1))
    return ArrayBatches(
        columns, np.arange(len(parts[0])), batch_size, seed=seed, shuffle=shuffle, steps=steps
    )
