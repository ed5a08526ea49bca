"""TF_USE_LEGACY_KERAS=1 on a script's first line."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
import tensorflow as tf
from tensorflow.keras import layers

model = tf.keras.Sequential()
try:
    model.add(layers.Dense(1, input_shape=(2,)))
    model.compile(tf.keras.optimizers.legacy.Adam(), "mse")
    model.fit(tf.ones((8, 2)), tf.ones((8, 1)), verbose=0)
    outcome = "trained"
except Exception as error:
    outcome = f"{type(error).__name__}: {str(error)[:110]}"
print("RESULT", type(model).__module__, layers.Dense.__module__, outcome)
