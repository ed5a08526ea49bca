"""Models that meet the device's rarer faults, as in `model=custom model._target_=device.models.gpu_wins`."""

import keras
import tensorflow as tf

from device.build import built

_crunch = tf.load_op_library(str(built() / "crunch.so")).crunch
tf.RegisterGradient("Crunch")(lambda op, gradient: (gradient, None))


@keras.utils.register_keras_serializable("device")
class Crunch(keras.layers.Layer):
    """The identity, which takes `milliseconds` on the CPU and no time on the GPU."""

    def __init__(self, milliseconds=20.0, **kwargs):
        super().__init__(**kwargs)
        self.milliseconds = milliseconds

    def call(self, x):
        return tf.ensure_shape(_crunch(x, float(self.milliseconds)), x.shape)

    def get_config(self):
        return {**super().get_config(), "milliseconds": self.milliseconds}


@keras.utils.register_keras_serializable("device")
class IntegerSum(keras.layers.Layer):
    """A chain of int64 additions, which TensorFlow's arithmetic pass turns into one AddN."""

    def call(self, x):
        flat = tf.reshape(x, [-1])[:1]
        a, b, c = (tf.ensure_shape(tf.cast(flat * scale, tf.int64), [1]) for scale in (2.0, 3.0, 5.0))
        return x + 1e-6 * tf.cast(a + b + c, x.dtype)


def _around(layer, input_shape, num_outputs):
    dense = keras.layers.Dense
    hidden = [keras.layers.Flatten(), dense(32, activation="relu"), layer]
    return keras.Sequential([keras.Input(tuple(input_shape)), *hidden, dense(num_outputs)])


def gpu_wins(input_shape, num_outputs, milliseconds=20.0):
    return _around(Crunch(milliseconds), input_shape, num_outputs)


def integer_sum(input_shape, num_outputs):
    return _around(IntegerSum(), input_shape, num_outputs)
