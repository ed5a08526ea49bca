"""Makes a few training steps for each line that it reads, and prints their median seconds.

    mlx_steps.py MODEL direct|child

`direct` is the body of the loop of Keras's `fit` on MLX. `child` is the same step from TensorFlow, through our child.
"""

import os
import statistics
import sys
import time

name, way = sys.argv[1:]
os.environ["KERAS_BACKEND"] = "mlx" if way == "direct" else "tensorflow"

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers  # noqa: E402

MODELS = {
    "MLP": (lambda: [layers.Dense(64, activation="relu")], (64,), 32),
    "CNN": (lambda: [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU()], (32, 32, 3), 128),
    "LSTM": (lambda: [layers.LSTM(32)], (16, 8), 32),
}
middle, shape, rows = MODELS[name]
model = keras.Sequential([keras.Input(shape), *middle(), layers.Flatten(), layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
batch = np.random.rand(rows, *shape).astype("float32"), np.arange(rows, dtype="int32") % 10


def direct():
    import mlx.core as mx

    model.train_on_batch(*batch)
    state = model._get_mlx_state(True, True, True, True)
    while True:
        logs, state = model.train_function(state, iter([tuple(map(keras.ops.convert_to_tensor, batch))]))
        mx.eval(logs, state)
        yield {name: float(log) for name, log in logs.items()}


def child():
    import tensorflow as tf

    from macml.runner.worker import engines

    runtime, tensors = engines.start("mlx", False, sys.exit), tuple(map(tf.constant, batch))
    runtime.share_variables()
    engine = runtime.load(model, "train", tensors)
    while True:
        yield engine.step(tensors)


steps = direct() if way == "direct" else child()
for _ in sys.stdin:
    times = []
    while len(times) < 3 or sum(times) < 0.1:
        began = time.monotonic()
        next(steps)
        times.append(time.monotonic() - began)
    print(statistics.median(times), flush=True)
