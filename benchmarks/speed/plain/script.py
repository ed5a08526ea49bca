"""An ordinary script: 50 epochs of a small convolutional network. It can die once, as its 41st epoch begins."""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np

keras.utils.set_random_seed(0)
x, y = np.random.rand(2000, 32, 32, 3).astype("float32"), np.random.randint(10, size=2000)
width = int(sys.argv[1])
blocks = [
    layer
    for size in (width, 2 * width)
    for layer in (keras.layers.Conv2D(size, 3, activation="relu"), keras.layers.MaxPooling2D())
]
model = keras.Sequential(
    [keras.Input((32, 32, 3)), *blocks, keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
begun = []
DIED = Path("__pycache__/died.json")  # A restart would take any other file back.
DIED.parent.mkdir(exist_ok=True)


def on_epoch_begin(epoch, logs):
    begun.append(time.time())
    model.stop_training = epoch == 40 and "die" in sys.argv
    if model.stop_training and not DIED.exists():
        DIED.write_text(json.dumps(begun))
        os.abort()


stamp = keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin)
model.fit(x, y, epochs=50, validation_split=0.2, verbose=2, callbacks=[stamp])
Path("begun.json").write_text(json.dumps(begun))
