"""Users' models for the digits, sound and unsound."""

import itertools
import os
import secrets
import signal
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers


def _stack(input_shape, num_outputs, *middle):
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(num_outputs)])


def _relu(units=32):
    return layers.Dense(units, activation="relu")


def everything_random(input_shape, num_outputs, kill_worker_at=(), kill_supervisor_at=()):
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
        Killer(kill_worker_at, kill_supervisor_at),
    )


class Killer(layers.Layer):
    """Sends SIGKILL during each of the given training steps, once in the life of the working folder."""

    def __init__(self, worker_at, supervisor_at, **kwargs):
        super().__init__(**kwargs)
        self.worker_at, self.supervisor_at = tuple(worker_at), tuple(supervisor_at)
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training and (self.worker_at or self.supervisor_at):
            tf.numpy_function(self._strike, [self.count + 1], [], stateful=True)
        if training:
            self.count.assign_add(1.0)
        return x

    def _strike(self, count):
        step, marker = int(count), Path(f"struck-{int(count)}")
        if step in (*self.worker_at, *self.supervisor_at) and not marker.exists():
            marker.touch()
            os.kill(os.getpid() if step in self.worker_at else os.getppid(), signal.SIGKILL)

    def get_config(self):
        return {**super().get_config(), "worker_at": self.worker_at, "supervisor_at": self.supervisor_at}


def embedding(input_shape, num_outputs):
    return _stack(
        input_shape, num_outputs, layers.Flatten(), layers.Embedding(2, 2), layers.Flatten(), _relu()
    )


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
    return _stack(
        input_shape, num_outputs, layers.Flatten(), RandomRelu(), layers.Dense(16, activation="elu")
    )


def raises(input_shape, num_outputs):
    print("building my model")
    raise KeyError("my own mistake")


class Misfit(layers.Layer):
    """Shapes that differ only once the step runs."""

    def call(self, x):
        return x + tf.reduce_mean(tf.stop_gradient(x) + tf.ones([100 + tf.cast(x[0, 0] > 0, tf.int32), 1]))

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


class Gambler(layers.Layer):
    """Aborts its process at random: about once in 700 training steps."""

    def call(self, x, training=False):
        if training:
            tf.numpy_function(
                lambda: os.abort() if secrets.randbelow(700) == 0 else None, [], [], stateful=True
            )
        return x


def aborts_at_random(input_shape, num_outputs, units):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(units), Gambler())


class Crasher(layers.Layer):
    """Aborts its process at the 60th training step, as long as there is a GPU."""

    def call(self, x, training=False):
        if training and tf.config.get_visible_devices("GPU"):
            tf.numpy_function(_crash_in_time, [], [], stateful=True)
        return x


def _crash_in_time(calls=itertools.count()):  # noqa: B008
    if next(calls) == 60:
        os.write(2, b"failed assertion <script>__name__ [bold] ${HOME}\n")
        os.abort()


def misbehaves(input_shape, num_outputs, how):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(), *[Crasher()] * (how == "crashes"))


def batch_norm_of_another_keras(input_shape, num_outputs):
    """Its epsilon cannot be compared. Keras's own layer never does that, and our fused one does."""

    class Epsilon(float):
        __ge__ = __lt__ = None

    layers = [keras.layers.Reshape((8, 8, 1)), keras.layers.BatchNormalization(), keras.layers.Flatten()]
    vars(layers[1])["epsilon"] = Epsilon(1e-3)
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(num_outputs)])


class NanAt(layers.Layer):
    def __init__(self, step, **kwargs):
        super().__init__(**kwargs)
        self.step, self.count = step, self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1.0)
        return x * tf.where(self.count >= self.step, float("nan"), 1.0)


def nan_at(input_shape, num_outputs, step):
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(), NanAt(step))


def own_mlp(input_shape, num_outputs):
    """The default model's layers, as a user would write them."""
    return _stack(input_shape, num_outputs, layers.Flatten(), _relu(128), _relu(128))


def relu_in_many_classes(input_shape, num_outputs):
    convolutions = (layers.Conv1D, layers.Conv1DTranspose, layers.SeparableConv1D)
    middle = [kind(8, 3, activation="relu") for kind in convolutions]
    return _stack(
        input_shape, num_outputs, layers.Reshape((8, 8)), *middle, layers.Flatten(), _relu(), layers.ReLU()
    )
