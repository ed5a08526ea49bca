"""Uses all that the table of patches is about, and prints which patches were installed and which were called."""

import contextlib
import functools
import json
import os
import sys
import threading
import types
from pathlib import Path

from macml.callbacks import patching

installed, called, put = set(), set(), patching._put


def spy(target, attributes):
    frame = sys._getframe(1)
    if frame.f_code.co_name != "shadow":  # It is being taken off.
        return put(target, attributes)
    while Path(frame.f_code.co_filename).stem in ("patching", "contextlib"):
        frame = frame.f_back
    module = Path(frame.f_code.co_filename).stem
    return put(target, {name: counted(f"{module} {name}", value) for name, value in attributes.items()})


def counted(key, value):
    if isinstance(value, property):
        return property(counted(key, value.fget), value.fset)
    if not isinstance(value, (types.FunctionType, functools.partial)):
        return value
    installed.add(key)

    @functools.wraps(value)
    def function(*args, **kwargs):
        called.add(key)
        return value(*args, **kwargs)

    function.autograph_info__ = None
    return function


patching._put = spy

import keras
import numpy as np
import tensorflow as tf
from keras import layers

x, y = np.random.rand(4, 4, 4, 2).astype("float32"), np.arange(4) % 2
pictures = keras.Input((4, 4, 2))
if sys.argv[1] == "tuning":
    h = layers.Reshape((8, 4))(layers.BatchNormalization()(pictures))
    h = layers.Conv1D(2, 2, dilation_rate=2, kernel_regularizer="l2")(layers.Dropout(0.1)(h))
    if keras.__version__.startswith("3.5."):  # Its attention has no need of `tf.einsum`.
        h = layers.EinsumDense("abc,cd->adb", (2, 6))(h)
    h = layers.GRU(2)(layers.Masking()(layers.MultiHeadAttention(1, 2)(h, h)))
else:
    h = layers.Dense(2, "relu", name="pinned")(layers.Flatten()(pictures))
model = keras.Model(pictures, layers.Dense(2, "softmax")(h))
model.compile(keras.optimizers.AdamW(), "sparse_categorical_crossentropy", metrics=["accuracy"])
vars(model.optimizer).update({"jit_compile": True} if keras.__version__ < "3" else {})
model.fit(
    x, y, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.get_weights())]
)
if sys.argv[1] != "tuning":
    model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)
    layers.Dense(1).build_from_config({"input_shape": (1, 1)})
    tf.function(lambda: tf.py_function(lambda: 1.0, [], tf.float32))(), tf.random.uniform([1])
    (thread := threading.Thread()).start(), thread.join()
tf.function(lambda: tf.random.uniform([1]))()
with contextlib.suppress(TypeError):  # It gets as far as the real one, which refuses this.
    os._exit("no status")
print(json.dumps([sorted(installed), sorted(called)]))
