"""Each back end draws other random numbers. While a step is traced for a check, all draw from one table."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src import backend

from macml.callbacks.patching import patched

# Its length is a prime, so that no axis of a tensor repeats it in step.
_TABLE = np.random.default_rng(0).uniform(0.001, 0.999, 4093).astype("float32")
WITHOUT_A_STAND_IN = ("beta", "binomial", "categorical", "gamma", "shuffle")


def _uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    """Stand in for `keras.random.uniform`, with numbers from the fixed table."""
    shape = [int(size) for size in shape]
    places = ops.mod(ops.arange(math.prod(shape), dtype="int32"), len(_TABLE))
    low = ops.cast(minval, "float32")
    high = ops.cast(maxval, "float32")
    drawn = low + (high - low) * ops.reshape(ops.take(_TABLE, places), shape)
    return ops.cast(drawn, dtype or keras.config.floatx())


def _normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Any:
    """Stand in for `keras.random.normal`, with uniform numbers of that mean and deviation from the fixed table."""
    return mean + stddev * _uniform(shape, -math.sqrt(3), math.sqrt(3), dtype)


def _randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None) -> Any:
    """Stand in for `keras.random.randint`, with numbers from the fixed table."""
    return ops.cast(ops.floor(_uniform(shape, minval, maxval, "float32")), dtype)


def _dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    """Stand in for `keras.random.dropout`, with a mask from the fixed table."""
    given = inputs.shape if noise_shape is None else noise_shape
    shape = [inputs.shape[axis - len(given)] if size is None else size for axis, size in enumerate(given)]
    is_kept = _uniform(shape, dtype="float32") >= rate
    return ops.where(is_kept, inputs / ops.cast(1 - rate, inputs.dtype), ops.zeros_like(inputs))


_STAND_INS: dict[str, Callable[..., Any]] = {
    "uniform": _uniform,
    "normal": _normal,
    "truncated_normal": _normal,
    "randint": _randint,
    "dropout": _dropout,
}


@contextlib.contextmanager
def fixed_draws() -> Iterator[set[str]]:
    """Within the block, make Keras's random functions draw from the fixed table.

    Yield the set of the names that get called.
    """
    asked: set[str] = set()

    def noting(name: str) -> Callable[..., Any]:
        """Return the stand-in for the random function `name`, or else the real one, wrapped to record its use."""
        draw = _STAND_INS.get(name) or getattr(backend.random, name)

        def noted(*args: Any, **kwargs: Any) -> Any:
            """Record that this random function was called, and call it."""
            asked.add(name)
            return draw(*args, **kwargs)

        return noted

    with patched(backend.random, **{name: noting(name) for name in (*_STAND_INS, *WITHOUT_A_STAND_IN)}):
        yield asked
