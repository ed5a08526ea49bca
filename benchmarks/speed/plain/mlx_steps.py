"""A script of `fit` alone, for Keras on any back end. Prints the median seconds from one step's end to the next."""

import itertools
import json
import statistics
import sys
import time

import keras
import numpy as np
from keras import layers

MODELS = {
    "MLP": (lambda: [layers.Dense(64, activation="relu")], (64,), 32, 600),
    "CNN": (lambda: [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU()], (32, 32, 3), 128, 20),
    "LSTM": (lambda: [layers.LSTM(32)], (16, 8), 32, 200),
}
middle, shape, rows, steps = MODELS[sys.argv[1]]
model = keras.Sequential([keras.Input(shape), *middle(), layers.Flatten(), layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
x, y = np.random.rand(rows * steps, *shape).astype("float32"), np.arange(rows * steps, dtype="int32") % 10
ends = []
clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.monotonic()))
model.fit(x, y, rows, verbose=0, callbacks=[clock], shuffle=False)
print(json.dumps({"seconds": statistics.median(b - a for a, b in itertools.pairwise(ends))}))
