"""The child's side under Metal's conditions: a cache with no practical limit, and a limit on buffers."""

import keras
import mlx.core as mx
import numpy as np

from macml.runner.worker.backends.mlx import packing, server

model = keras.Sequential([keras.Input((None, 64)), keras.layers.Dense(64, use_bias=False)])
child, kernel = server.Server(on_gpu=False), np.eye(64, dtype="float32")
keys = [[0] * len(group) for group in packing.variable_groups(model, "predict")]
child.load(0, packing.pack(model, "predict"), "predict", keys, (np.ones((1, 1, 64), "float32"),), {0: kernel})
mx.set_cache_limit(1 << 32)
for length in range(1, 60):
    x = np.ones((4, int(100 * 1.08**length), 64), "float32")
    child.step(0, (x,), {}, True)
assert mx.get_cache_memory() <= 3 * x.nbytes, mx.get_cache_memory() / x.nbytes


def exhausted(*arguments):
    raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")


child._steps[0].run = exhausted
np.testing.assert_array_equal(child.step(0, (x,), {}, True), x)
