"""Scripts that cannot run under MLX, by the name in the first argument. Each prints its final loss."""

import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

case = sys.argv[1]
keras.utils.set_random_seed(0)
x, y = np.random.rand(64, 3).astype("float32"), np.random.rand(64, 1).astype("float32")
weight = tf.Variable(2.0, trainable=False)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


first = {
    "strings": lambda: [keras.Input((3,), dtype="string"), layers.Hashing(8), layers.Embedding(8, 1)],
    "draws": lambda: [keras.Input((3,)), layers.Lambda(lambda x: x + tf.random.normal([3], seed=1), (3,))],
}.get(case, lambda: [keras.Input((3,))])()
model = (OwnStep if case == "own step" else keras.Sequential)([*first, layers.Flatten(), layers.Dense(1)])
loss = (lambda a, b: keras.ops.square(a - b) * weight) if case == "variable" else "mse"
model.compile("sgd", loss, run_eagerly=case == "eager")
if case == "tape":
    with tf.GradientTape() as tape:
        error = tf.reduce_mean((model(x) - y) ** 2)
    model.optimizer.apply(tape.gradient(error, model.trainable_weights), model.trainable_weights)
data = tf.data.Dataset.from_tensor_slices((x.astype(str) if case == "strings" else x, y)).batch(32)
print(model.fit(data, epochs=2, verbose=0).history["loss"][-1])
