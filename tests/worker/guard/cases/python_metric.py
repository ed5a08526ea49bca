"""A metric that calls Python. Each call is counted, since a check must not make another."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
x, calls = np.random.randn(128, 4).astype("float32"), []


def median_error(truth, answer):
    def in_numpy(errors):
        calls.append(1)
        return np.median(errors)

    return tf.ensure_shape(tf.numpy_function(in_numpy, [abs(truth - answer)], tf.float32), [])


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.05), "mse", metrics=[median_error], steps_per_execution=2)
history = model.fit(x, np.abs(x[:, :1]), epochs=3, verbose=0, shuffle=False).history
print(history["median_error"][-1], len(calls))
