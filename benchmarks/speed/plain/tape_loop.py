"""An eager tape loop over a small convolutional network. Prints the seconds of its 1,500 steps."""

import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
middle = [
    layers.Conv2D(8, 3),
    layers.BatchNormalization(),
    layers.ReLU(),
    layers.Dropout(0.1),
    layers.Flatten(),
]
model = keras.Sequential([keras.Input((8, 8, 1)), *middle, layers.Dense(32, "relu"), layers.Dense(4)])
optimizer, loss_of = keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
began = time.monotonic()
for _ in range(1500):
    x, y = np.random.rand(32, 8, 8, 1).astype("float32"), np.random.randint(4, size=32)
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
print(time.monotonic() - began)
