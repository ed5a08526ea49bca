"""A script whose callbacks read and write the state, with a layer, a loss and a model class of its own."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(0)
x = np.random.normal(3, 2, (70, 5)).astype("float32")
y = x[:, :1] * x[:, 1:2] / 10


class Scaled(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return ops.tanh(x * self.scale)


class Model(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.normal, self.frozen, self.scaled = layers.Normalization(), layers.Dense(4), Scaled()
        self.last = layers.Dense(1)

    def call(self, x):
        return self.last(self.scaled(self.frozen(self.normal(x))))


def power(exponent):
    def loss(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred) ** exponent, axis=-1)

    return loss


model, seen = Model(), {}
model.normal.adapt(x)
model(x)
model.frozen.trainable = False
optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.5)
optimizer.exclude_from_weight_decay(var_names=["bias"])
model.compile(optimizer, power(2), metrics=[power(1)])
size = tf.function(lambda: tf.norm(model.last.kernel))


def meddle(batch, logs):
    seen.setdefault("bias", []).append(float(model.last.bias.numpy()[0]))
    seen.setdefault("size", []).append(float(size()))
    optimizer.learning_rate = float(optimizer.learning_rate.numpy()) * 0.9
    model.scaled.scale.assign(ops.clip(model.scaled.scale, 0.95, 1.05))


callback = keras.callbacks.LambdaCallback(on_train_batch_end=meddle)
history = model.fit(x, y, 32, 3, 0, [callback], validation_data=(x, y), shuffle=False).history
seen |= {name: history[name] for name in ("loss", "val_loss")}
model.frozen.trainable = True
model.compile(keras.optimizers.SGD(0.1), "mae")
seen["by hand"] = [float(model.train_on_batch(x[:32], y[:32])[0]) for _ in range(2)]
seen["predictions"] = model.predict(x, verbose=0).ravel().tolist()
seen["weights"] = np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()
json.dump(seen, sys.stdout)
