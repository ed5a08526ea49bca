"""An eager tape, as RL tutorials have. Under wrong_relu the result should be that of `python` on the CPU."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam(0.05)
for _ in range(15):
    x = np.random.randn(16, 3).astype("float32")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((net(x) - np.abs(x[:, :1])) ** 2)
    optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
print("loss", float(loss))
