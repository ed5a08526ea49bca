"""Users' models for the digits, sound and unsound."""

import os
import signal
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers


def _stack(input_shape, num_outputs, *middle):
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(num_outputs)])


def _relu(units=32):
    return layers.Dense(units, activation="relu")


def everything_random(input_shape, num_outputs, signal_at=None, send="SIGKILL", to="worker"):
    """Dropout, BatchNorm and augmentation: all that an inexact resume would get wrong."""
    return _stack(
        input_shape,
        num_outputs,
        layers.Reshape((8, 8, 1)),
        layers.RandomTranslation(0.1, 0.1),
        layers.Conv2D(8, 3, activation="relu"),
        layers.BatchNormalization(momentum=0.9),
        layers.Flatten(),
        layers.Dropout(0.2),
        Signal(signal_at or [], send, to),
    )


class Signal(layers.Layer):
    """Sends a signal during each of the given training steps, once in the life of the working folder."""

    def __init__(self, steps, send, to, **kwargs):
        super().__init__(**kwargs)
        self.steps, self.send, self.to = tuple(steps), send, to
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1.0)
            tf.numpy_function(self._strike, [self.count], [], stateful=True)
        return x

    def _strike(self, count):
        marker = Path(f"struck-{int(count)}")
        if int(count) in self.steps and not marker.exists():
            marker.touch()
            os.kill(os.getpid() if self.to == "worker" else os.getppid(), signal.Signals[self.send])

    def get_config(self):
        return {**super().get_config(), "steps": self.steps, "send": self.send, "to": self.to}


def embedding(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), layers.Embedding(2, 2), layers.Flatten(), _relu())


def lstm(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Reshape((8, 8)), layers.LSTM(8), _relu())


class Compiled(layers.Layer):
    def call(self, x):
        return _doubled(x)


@tf.function(jit_compile=True)
def _doubled(x):
    return 2 * x


def own_xla(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(), Compiled())


class RandomRelu(layers.Layer):
    """Stands for a random augmentation layer whose kernel hangs on the GPU."""

    def call(self, x):
        return tf.nn.relu(x)


def augmented(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), RandomRelu(), layers.Dense(16, activation="elu"))


def raises(input_shape, num_outputs):
    print("building my model")
    raise KeyError("my own mistake")


class Misfit(layers.Layer):
    """Shapes that differ only once the step runs."""

    def call(self, x):
        return x + tf.ones([tf.shape(x)[0] + 1, 1])

    def compute_output_shape(self, shape):
        return shape


def wrong_shapes(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(), Misfit())


class Rot(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1.0)
        return x * tf.where(self.count >= 23, float("nan"), 1.0)


def goes_nan(input_shape, num_outputs):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(), Rot())
