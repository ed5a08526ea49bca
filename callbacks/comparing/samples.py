"""Turns the data that a user hands to `ParityCheck` into a few NumPy batches."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_BATCH_SIZE = 32


def sample_batches(data: Any, count: int) -> list[tuple[Any, ...]]:
    """Up to `count`. A tuple, a dict or an array is a whole data set; other iterables yield batches."""
    if callable(data):
        data = data()
    if isinstance(data, (tuple, dict)) or hasattr(data, "shape"):
        batches = _cut(_as_tuple(data), count)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        batches = [data[index] for index in range(min(count, len(data)))]
    else:
        batches = list(itertools.islice(data, count))
    if not batches:
        raise ValueError("there is no batch to check with")
    return [tf.nest.map_structure(_array, _as_tuple(batch)) for batch in batches]


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def _cut(whole: tuple[Any, ...], count: int) -> list[Any]:
    examples = len(next(leaf for leaf in tf.nest.flatten(whole) if leaf is not None))
    size = min(_BATCH_SIZE, examples)
    # Whole batches only, since another shape would cost another trace.
    parts = [slice(start, start + size) for start in range(0, examples - size + 1, size or 1)[:count] if size]
    return [
        tf.nest.map_structure(lambda a, part=part: None if a is None else a[part], whole) for part in parts
    ]


def _array(leaf: Any) -> np.ndarray | None:
    if leaf is None:
        return None
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
        raise TypeError("ragged and sparse inputs cannot be compared")
    array = np.asarray(leaf)
    # As `fit` does.
    return array.astype(keras.backend.floatx()) if array.dtype == np.float64 else array
