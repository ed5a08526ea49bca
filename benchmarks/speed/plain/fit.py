"""Plain `model.fit` on the shipped models. Prints when each epoch ended."""

import json
import os
import sys
import time

name, epochs, source, *switches = sys.argv[1:]
os.environ.update(switch.split("=") for switch in switches)

import keras  # noqa: E402
import numpy as np  # noqa: E402

from macml.runner.models import mlp, recurrent, resnet  # noqa: E402

with np.load(source) as arrays:
    x, y = arrays["x"], arrays["y"]
build = {"mlp": mlp.build, "lstm": recurrent.build, "resnet": resnet.build}[name]
model = build(x.shape[1:], 10, statistics={"mean": 0.5, "variance": 0.1})
optimizer, batch_size = "adam", 32
if name == "resnet":
    augment = [
        keras.layers.ZeroPadding2D(4),
        keras.layers.RandomCrop(32, 32),
        keras.layers.RandomFlip("horizontal"),
    ]
    model = keras.Sequential([keras.Input(x.shape[1:]), *augment, model])
    optimizer, batch_size = keras.optimizers.SGD(0.02, 0.9, nesterov=True), 128
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
ends = []
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ends.append(time.time()))
model.fit(x, y, batch_size, int(epochs), verbose=0, callbacks=[clock])
print(json.dumps({"ends": ends}))
