"""The first batch is a short one, as batch().shuffle() can give, so step 2 is traced again. That is no slow GPU."""

import time

import keras
import numpy as np
import tensorflow as tf


class SlowToTrace(keras.layers.Layer):
    """Stands in for a large model: tracing takes 3 s, and the steps themselves cost nothing."""

    def call(self, x):
        time.sleep(3)
        return x

    def compute_output_shape(self, shape):
        return shape


keras.utils.set_random_seed(0)
x = np.random.rand(32 * 20 + 5, 8).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((x, x.sum(1)))
batches = rows.take(5).batch(32).concatenate(rows.skip(5).batch(32))
model = keras.Sequential(
    [keras.Input((8,)), keras.layers.Dense(16, "tanh"), SlowToTrace(), keras.layers.Dense(1)]
)
model.compile("rmsprop", "mse")
print("loss", model.fit(batches, epochs=4, verbose=0).history["loss"][-1])
