"""A GradientTape loop, and a train_on_batch loop."""

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 2)).astype("float32")
y = (x[:, :1] * x[:, 1:] > 0).astype("float32")


def build():
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    )
    model.set_weights([rng.normal(size=w.shape) * 0.5 for w in model.get_weights()])
    return model


one, optimizer = build(), keras.optimizers.Adam(0.05)


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, one(x)))
    optimizer.apply(tape.gradient(loss, one.trainable_weights), one.trainable_weights)
    return loss


first = [float(step()) for _ in range(100)][-1]
two = build()
two.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", jit_compile=False)
for _ in range(100):
    two.reset_metrics()
    second = float(two.train_on_batch(x, y))
print("RESULT tape loss", round(first, 3), "train_on_batch loss", round(second, 3))
