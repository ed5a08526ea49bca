"""`ParityCheck` and `cpu_twin` against the test device. test_on_device.py runs these."""

import os
import random
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import device
from device.small_models import X, Y, compiled, mlp, values
from macml.callbacks import ParityCheck
from macml.callbacks.events import DeviceTimed, FaultSeen, ParityChecked
from macml.callbacks.keras_compat import KERAS_3, metric_state, model_state, optimizer_state, tf_variable
from macml.callbacks.twin import cpu_twin


def checker(model, data=(X, Y), report=lambda event: None):
    check = ParityCheck(data, report=report)
    check.set_model(model)
    return check


def assert_passes(result):
    assert isinstance(result, ParityChecked) and result.not_checked is None, result


def blamed(result):
    assert isinstance(result, FaultSeen), result
    return result.fault.layers


def calls():
    return device.kernel_calls(Path(os.environ["TEST_DEVICE_STATE"]))


def state(model):
    return values(model_state(model) + metric_state(model) + optimizer_state(model.optimizer))


class Scale(layers.Layer):
    """Has no get_config, and is in no registry."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors
        self.parts = {"inner": layers.Dense(8, activation="relu", kernel_regularizer="l2", name="inner")}

    def call(self, x):
        return self.parts["inner"](x) * self.factors


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [Scale(np.full(8, 2, "float32")), layers.BatchNormalization(), layers.Dropout(0.5)]
        self.head = layers.Dense(2)

    def call(self, x, training=False):
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(x)


class OwnGraph(layers.Layer):
    """Keeps the first graph that it is traced into."""

    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(0.5)

    @tf.function
    def call(self, x, training=False):
        return self.dropout(x, training=training)


def with_own_graph():
    return keras.Sequential([keras.Input((8,)), layers.Dense(8), OwnGraph(), layers.Dense(2)])


def two_headed():
    inputs = {"a": keras.Input((8,), name="a"), "b": keras.Input((8,), name="b")}
    shared = layers.Dense(8, activation="relu")
    hidden = layers.Lambda(lambda pair: pair[0] - pair[1])([shared(inputs["a"]), shared(inputs["b"])])
    return keras.Model(inputs, [layers.Dense(2)(hidden), layers.Dense(2)(hidden)])


def test_each_wrong_kernel_is_caught_and_its_layer_named():
    check = checker(compiled(mlp()))
    assert_passes(check.check(0))
    with device.switched(wrong_relu=True):
        assert blamed(check.check(1)) == ("first",)
    with device.switched(wrong_gradient=True):
        result = check.check(2)
    assert blamed(result) == ("second",) and "gradient" in result.fault.evidence and result.fault.step == 2
    with device.switched(wrong_update=True):
        assert check.check(3).fault.in_update
    assert_passes(check.check(4))


def test_a_bad_fusion_is_caught_in_an_uncompiled_model():
    apart = keras.Sequential([keras.Input((8,)), layers.Dense(8), layers.ReLU(name="relu"), layers.Dense(2)])
    with device.switched(bad_fusion=True):
        assert blamed(checker(mlp(), X).check(0, training=False)) == ("first",)
        assert blamed(checker(apart, X).check(0, training=False)) == ("relu",)
        tf.config.optimizer.set_experimental_options({"use_plugin_optimizers": False})
        try:
            assert_passes(checker(mlp(), X).check(0, training=False))
        finally:
            tf.config.optimizer.set_experimental_options({"use_plugin_optimizers": True})


def test_training_is_the_same_with_and_without_it():
    def train(build, callbacks):
        keras.utils.set_random_seed(3)
        model = compiled(build())
        model.fit(X, Y, batch_size=32, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return state(model), random.random(), np.random.rand()

    for build in (mlp, Subclassed, with_own_graph):
        events = []
        np.testing.assert_equal(train(build, [ParityCheck((X, Y), report=events.append)]), train(build, []))
        checks = [event for event in events if not isinstance(event, DeviceTimed)]
        assert (checks[0].step, checks[-1].step) == (0, 6)
        for result in checks:
            assert_passes(result)


def test_the_cpu_is_timed_before_the_gpu_runs():
    before, seen = calls()["Relu"], []
    checker(compiled(mlp()), report=lambda event: seen.append((event, calls()["Relu"] - before))).check(0)
    (cpu, relus_then), (gpu, relus_later), _ = seen
    assert (cpu.device, gpu.device, relus_then) == ("cpu", "gpu", 0) and relus_later > 0


def test_noise_is_no_fault_even_in_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        half = compiled(mlp())
    finally:
        keras.mixed_precision.set_global_policy("float32")
    with device.switched(noise=True):
        for check in (checker(compiled(mlp())), checker(half)):
            assert_passes(check.check(0))
            assert check.closest > 0
    with device.switched(wrong_relu=True):
        assert blamed(check.check(1)) == ("first",)


def test_random_ops_that_repeat_are_caught():
    check = checker(compiled(mlp()))
    with device.switched(stuck_random=True):
        assert blamed(check.check(0)) == ("dropout",)


def test_what_cannot_be_compared_is_not_a_fault():
    with device.switched(oom=True):
        assert "OOM" in checker(mlp(), X).check(0, training=False).not_checked
    in_python = layers.Lambda(lambda x: tf.numpy_function(np.sin, [x], x.dtype), output_shape=(8,))
    assert (
        "Python" in checker(keras.Sequential([keras.Input((8,)), in_python]), X).check(0, False).not_checked
    )
    assert "not finite" in checker(mlp(), X * np.nan).check(0, training=False).not_checked
    assert "no batch" in checker(mlp(), []).check(0).not_checked


def test_a_loop_that_never_ends_meets_the_deadline():
    def for_ever(x):
        return tf.while_loop(lambda x: tf.reduce_min(tf.abs(x)) >= 0, lambda x: [-x], [x])[0]

    model = keras.Sequential([keras.Input((8,)), layers.Lambda(for_ever, output_shape=(8,))])
    with mock.patch("macml.callbacks.comparing.graph_copy._DEADLINE_SECONDS", 0.2):
        assert "has not ended" in checker(model, X).check(0, training=False).not_checked


def test_alone_it_warns_once_in_evaluate_and_in_predict():
    model = compiled(mlp())
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)
    with device.switched(wrong_relu=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.evaluate(dataset, verbose=0, callbacks=[ParityCheck(dataset)])
        model.predict(X, verbose=0, callbacks=[ParityCheck(lambda: [(X[:16],)])])
    assert sum("starting in layer first" in str(warning.message) for warning in caught) == 2


def test_a_twin_trains_on_the_cpu_like_its_model_and_shares_nothing():
    pair = ({"a": X, "b": X[::-1]}, (Y, Y))
    for model, batch in ((compiled(two_headed(), ["mse", "mae"]), pair), (compiled(Subclassed()), (X, Y))):
        model.train_on_batch(*batch)
        before, relus, seeds = state(model), calls()["Relu"], random.getstate()
        count = int(layers.Softmax().name.partition("_")[2] or 0)
        twin = cpu_twin(model)
        np.testing.assert_equal(state(twin), before)
        assert random.getstate() == seeds and layers.Softmax().name == f"softmax_{count + 1}"
        with tf.device("/CPU:0"):
            tf.function(twin.train_step)(tf.nest.map_structure(tf.constant, batch))
        assert all("CPU" in tf_variable(v).device for v in twin.weights + optimizer_state(twin.optimizer))
        assert calls()["Relu"] == relus and int(twin.optimizer.iterations.numpy()) == 2
        np.testing.assert_equal(state(model), before)
        assert_passes(checker(model, batch).check(1))


def test_an_unbuilt_model_with_its_own_train_step_is_checked():
    class Autoencoder(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(x) - x))
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
            )
            return {"loss": loss}

    events = []
    model = Autoencoder([layers.Dense(4, activation="relu", name="code"), layers.Dense(8)])
    with device.switched(wrong_gradient=True):
        compiled(model, loss=None).fit(X, verbose=0, callbacks=[ParityCheck(X, report=events.append)])
    assert blamed(events[-1]) == ("code",)


def test_a_recurrent_twin_keeps_off_cudnn():
    model = keras.Sequential([keras.Input((8, 1)), layers.LSTM(2, dropout=0.2)])
    with tf.device("/CPU:0"):
        assert tf.function(cpu_twin(model))(X[..., None]).shape == Y.shape
    assert model.layers[0].use_cudnn if KERAS_3 else model.layers[0]._could_use_gpu_kernel
