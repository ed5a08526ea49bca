"""A model with its own train_step and no call, as VAEs and GANs are written."""

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 2)).astype("float32")
y = (x[:, :1] * x[:, 1:] > 0).astype("float32")


class Trainer(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = keras.Sequential(
            [keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
        )
        self.net.set_weights([rng.normal(size=w.shape) * 0.5 for w in self.net.get_weights()])

    def train_step(self, data):
        inputs, targets = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(targets, self.net(inputs)))
        self.optimizer.apply(tape.gradient(loss, self.net.trainable_weights), self.net.trainable_weights)
        return {"error": loss}


model = Trainer()
model.compile(keras.optimizers.Adam(0.05), jit_compile=False)
history = model.fit(x, y, epochs=12, shuffle=False, verbose=0)
print("RESULT loss", round(history.history["error"][-1], 3))
