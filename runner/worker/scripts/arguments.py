"""The arguments of `model.fit`, as a `FitCall`."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from macml.runner.data.batching.batches import Batch, Batches
from macml.runner.data.batching.foreign import as_batches, is_stream
from macml.runner.data.batching.mapped_batches import mapped
from macml.runner.worker.loop.fit import FitCall
from macml.runner.worker.scripts.identity import identity_of


def as_call(model: Any, given: Mapping[str, Any], index: int, nan_is_fatal: bool) -> FitCall:
    """`given` holds every parameter of `fit`. Raises where only Keras itself could do as they ask."""
    training, validation = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
    if validation is not None and not isinstance(validation, tuple | list):
        validation = (validation,)
    elif validation is None and given["validation_split"]:
        training, validation = _split_off_the_end(training, given["validation_split"])
    epochs = given["epochs"] - given["initial_epoch"]
    for parts, steps in ((training, given["steps_per_epoch"]), (validation, given["validation_steps"])):
        if parts and isinstance(parts[0], Iterator) and steps is None and epochs > 1:
            raise ValueError("a generator of unknown length cannot be read for several epochs")
    # It follows the script's own seed, and draws nothing from it.
    state = np.random.get_state(legacy=False)["state"]
    seed = zlib.crc32(state["key"].tobytes()) + state["pos"] + index
    train = _batches(training, given["batch_size"], given["steps_per_epoch"], bool(given["shuffle"]), seed)
    held_out = None
    if validation:
        size = given["validation_batch_size"] or given["batch_size"]
        held_out = _batches(validation, size, given["validation_steps"], False, seed)
    identity = identity_of(model, training[0], train, given)
    if given["class_weight"]:
        train = _weighted(train, given["class_weight"])
    every = given["validation_freq"]
    return FitCall(
        train,
        given["epochs"],
        identity,
        held_out,
        tf.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or []),
        index,
        given["initial_epoch"],
        lambda epoch: (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every,
        verbose=1 if given["verbose"] == "auto" else given["verbose"],
        nan_is_fatal_on_cpu=False,
        nan_is_fatal_on_gpu=nan_is_fatal,
        may_run_out=True,
    )


def _batches(parts: Any, size: int | None, steps: int | None, shuffle: bool, seed: int) -> Batches:
    steps = None if steps in (None, -1) else int(steps)
    if (
        isinstance(parts[0], tf.data.Dataset)
        and steps
        and 0 <= (count := int(parts[0].cardinality())) < steps
    ):
        steps = count
    parts = parts if is_stream(parts[0]) else [_as_keras_reads(part) for part in parts]
    return as_batches(*parts, batch_size=size, shuffle=shuffle, seed=seed, steps=steps)


def _as_keras_reads(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _as_keras_reads(value) for name, value in part.items()}
    if _is_a_nest(part):
        return [_as_keras_reads(value) for value in part]
    pandas = sys.modules.get("pandas")
    return part.to_numpy()[:, None] if pandas and isinstance(part, pandas.Series) else part


def _is_a_nest(part: Any) -> bool:
    return (
        isinstance(part, list | tuple)
        and bool(part)
        and all(hasattr(item, "shape") and item.shape for item in part)
    )


def _split_off_the_end(parts: tuple[Any, ...], share: float) -> tuple[Any, Any]:
    def rows(part: Any, cut: Any) -> Any:
        if isinstance(part, dict):
            return {name: rows(value, cut) for name, value in part.items()}
        if _is_a_nest(part):
            return [rows(value, cut) for value in part]
        if part is None:
            return None
        count = part.shape[0] if hasattr(part, "shape") else len(part)
        at = math.floor(count * (1.0 - share))
        return getattr(part, "iloc", part)[cut(at)]

    if is_stream(parts[0]):
        raise ValueError("validation_split needs arrays")
    return [rows(part, slice) for part in parts], [rows(part, lambda at: slice(at, None)) for part in parts]


def _weighted(train: Batches, class_weight: Mapping[int, float]) -> Batches:
    spec = train.dataset(0).element_spec
    if len(spec) != 2 or not isinstance(spec[1], tf.TensorSpec):
        raise ValueError("class_weight needs one target and no sample_weight")
    weights = {int(label): float(weight) for label, weight in class_weight.items()}
    table = [weights.get(label, 1.0) for label in range(max(weights) + 2)]

    def weigh(batch: Batch) -> Batch:
        y = batch[1]
        if y.shape.rank > 1:
            y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, axis=-1)
        labels = tf.cast(tf.round(tf.cast(y, tf.float32)), tf.int32)
        return batch[0], batch[1], tf.gather(table, tf.minimum(labels, len(table) - 1))

    return mapped(train, weigh)
