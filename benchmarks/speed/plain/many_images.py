"""Reads every file in `images/`, in Python or through `tf.data`, trains briefly, and prints how long both took."""

import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

began = time.monotonic()
keras.utils.set_random_seed(0)
paths = sorted(map(str, Path("images").iterdir()))
if sys.argv[1] == "Python":
    pixels = np.array([np.frombuffer(Path(path).read_bytes(), "uint8") for path in paths])
    images = tf.data.Dataset.from_tensor_slices(pixels)
else:
    images = tf.data.Dataset.from_tensor_slices(paths).map(
        lambda path: tf.reshape(tf.io.decode_raw(tf.io.read_file(path), "uint8"), [3072])
    )
data = images.map(lambda image: (tf.cast(image, "float32") / 255, 1.0)).batch(32)
model = keras.Sequential([keras.Input((3072,)), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(data.take(10), verbose=0)
print(time.monotonic() - began)
Path("missing at first").read_text()
