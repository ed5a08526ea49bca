"""Models and data as users write them."""

import keras
import numpy as np
import tensorflow as tf


def ending(input_shape, num_outputs, activation=None, units=None):
    last = keras.layers.Dense(units or num_outputs, activation=activation)
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), last])


def failing(input_shape, num_outputs):
    raise ZeroDivisionError("mine")


class Subclassed(keras.Model):
    def __init__(self, num_outputs):
        super().__init__()
        self.flatten, self.dense = (
            keras.layers.Flatten(),
            keras.layers.Dense(num_outputs, activation="softmax"),
        )

    def call(self, x):
        return self.dense(self.flatten(x))


class Autoencoder(keras.Model):
    def __init__(self, input_shape):
        super().__init__()
        self.dense = keras.layers.Dense(input_shape[0])

    def call(self, x):
        return self.dense(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[0]))
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
        )
        return {"loss": loss}


def two_headed(input_shape, num_outputs, as_list=False):
    inputs = {name: keras.Input(shape, name=name) for name, shape in input_shape.items()}
    x = keras.layers.Concatenate()(list(inputs.values()))
    outputs = {name: keras.layers.Dense(size, name=name)(x) for name, size in num_outputs.items()}
    return keras.Model(inputs, list(outputs.values())[::-1] if as_list else outputs)


def points(count=40):
    x = np.random.default_rng(0).normal(size=(count, 3))
    return x, (x[:, 0] > 0.5).astype(int)


def unlabelled():
    return (points()[0],)


def two_by_two():
    x, y = points()
    return {"a": x, "b": x[:, :2]}, {"size": x[:, 1], "kind": np.array(["low", "high"])[y]}


def datasets(batch_size):
    x, y = points()
    dataset = tf.data.Dataset.from_tensor_slices((x, np.eye(2)[y])).batch(batch_size)
    return {"train": dataset, "validation": dataset}


def sequences():
    for length in range(2, 12):
        yield np.ones((4, length, 3)), np.arange(4) % 2
