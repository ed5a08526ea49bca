"""A GradientTape loop, followed by one predict."""

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 2)).astype("float32")
y = (x[:, :1] * x[:, 1:] > 0).astype("float32")
model = keras.Sequential(
    [keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
)
model.set_weights([rng.normal(size=w.shape) * 0.5 for w in model.get_weights()])
optimizer = keras.optimizers.SGD(0.5)


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, model(x)))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


for _ in range(100):
    step()
model.compile(jit_compile=False)
print("RESULT accuracy", float(((model.predict(x, verbose=0) > 0.5) == y).mean()))
