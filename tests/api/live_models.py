"""Compares `macml.runner.fit(model)` with plain Keras. It runs as a script, or as a cell."""

import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

import macml.runner

x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
y = np.abs(x).sum(1, keepdims=True)
SHIFT = np.float32(0.5)
KERAS_3 = keras.__version__ >= "3"
QUIET = {"overrides": ["mlflow.enabled=false"]}


class Scaled(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.by = 1.0

    def call(self, x):
        return self.by * x


class Block(keras.Model):
    """As the tutorials write one: with arguments, and no get_config."""

    def __init__(self, units):
        super().__init__()
        self.inner, self._twice = [keras.layers.Dense(units, "tanh") for _ in range(2)], 2.0

    def build(self, shape):
        self.shift = self.add_weight(
            name="shift", shape=(shape[-1],), initializer="ones", regularizer="l2" if KERAS_3 else None
        )

    def call(self, x):
        return self._twice * self.inner[1](self.inner[0](x + self.shift))


def pinball(true, answer):
    return tf.maximum(0.3 * (true - answer), -0.7 * (true - answer))


def build(loss=pinball):
    keras.utils.set_random_seed(0)
    # Keras 2's dropout keeps its state inside an op, which cannot leave its process.
    dropout = keras.layers.Dropout(0.2 * KERAS_3)
    middle = [
        keras.layers.Lambda(lambda t: t + SHIFT),
        keras.layers.Dense(8, "relu"),
        dropout,
        Scaled(),
        Block(3),
    ]
    model = keras.Sequential([*middle, keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    model.layers[3].by = 2.0  # No config holds this.
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])  # Nor this.
    model.compile(optimizer, loss, metrics=["mae"], jit_compile=False)
    return model


def state(model):
    variables = model.optimizer.variables
    return [
        one.numpy().tolist() for one in (*model.weights, *(variables() if callable(variables) else variables))
    ]


def two_calls():
    plain, options = build(), {"epochs": 2, "validation_split": 0.25}
    right = [plain.fit(x, y, verbose=0, **options).history for _ in range(2)]
    model = build()
    histories = [macml.runner.fit(model, x, y, **options, **QUIET) for _ in range(2)]
    assert isinstance(histories[0], keras.callbacks.History)
    assert [history.history for history in histories] == right
    assert state(model) == state(plain)
    print("the weights of plain Keras")


def frozen_parts():
    def build_frozen(change, after_compile):
        keras.utils.set_random_seed(0)
        inner = [keras.Input((4,)), keras.layers.Dense(4), keras.layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((4,)), keras.Sequential(inner), keras.layers.Dense(1)])
        if not after_compile:
            change(model.layers[0])
        model.compile("adam", "mse", jit_compile=False)
        if after_compile:
            change(model.layers[0])
        return model

    def freeze(base):
        base.trainable = False

    def freeze_all_but_one(base):
        base.trainable = False
        base.layers[1].trainable = True

    for case in [(freeze_all_but_one, False), (freeze, True)]:
        plain, model = build_frozen(*case), build_frozen(*case)
        for _ in range(2):
            right = plain.fit(x, y, shuffle=False, verbose=0).history
            assert macml.runner.fit(model, x, y, shuffle=False, **QUIET).history == right, case
            assert state(model) == state(plain), case
    print("the same layers train")


def interrupted():
    caller, model = os.getpid(), build("mse")
    press = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: epoch == 1 and model.built and os.kill(caller, signal.SIGINT)
    )
    try:
        macml.runner.fit(model, x, y, batch_size=96, epochs=10**6, shuffle=False, callbacks=[press], **QUIET)
    except KeyboardInterrupt:
        plain, steps = build("mse"), int(model.optimizer.iterations.numpy())
        plain.fit(x, y, batch_size=96, epochs=steps, shuffle=False, verbose=0)
        assert steps >= 2 and state(model) == state(plain)
        print("left at a step")


def random_constants():
    def seeded():
        shift = np.random.normal(size=4).astype("float32")
        model = keras.Sequential([keras.layers.Lambda(lambda t: t + shift), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def unseeded():
        model = keras.Sequential(
            [keras.layers.Rescaling(np.random.default_rng().random()), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse", jit_compile=False)
        return model

    for build_model in (seeded, unseeded):
        model, history = macml.runner.fit(build_model, x, y, validation_data=(x, y), **QUIET)
        assert np.isclose(model.evaluate(x, y, verbose=0), history.history["val_loss"][-1])
    print("the same model")


if __name__ == "__main__" and "ipykernel" not in sys.modules:
    globals()[sys.argv[1]]()
