"""The monitors, `locate` and the fused updates, on the test device. test_on_device.py runs these."""

import os
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import device
from device.models import Crunch, integer_sum
from device.small_models import X, Y, compiled, mlp, values
from macml.callbacks import MemoryMonitor, PlacementMonitor, StepTimeMonitor
from macml.callbacks.blame import locate, with_alike
from macml.callbacks.events import DeviceMemorySampled, FaultKind, FaultSeen, Notice
from macml.callbacks.measuring.footprint import footprint_mb
from macml.callbacks.measuring.system import MachineLoad


def faults(events):
    return [event.fault for event in events if isinstance(event, FaultSeen)]


def calls():
    return device.kernel_calls(Path(os.environ["TEST_DEVICE_STATE"]))


def error_of(model):
    with pytest.raises(tf.errors.OpError) as caught:
        compiled(model).train_on_batch(X, Y)
    return locate(str(caught.value), model)


def tiny():
    return keras.Sequential([keras.Input((8,)), layers.Dense(2, activation="relu")])


def findings_on_slowing(data, seconds):
    """Steps take `seconds` on the monitor's clock, and 20 times that from the 60th on, on an idle machine."""
    events, clock = [], SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def tick(batch, logs):
        clock.now += seconds * (1 if batch < 60 else 20)
        model.stop_training = any("has gone" in str(event) for event in events)

    model = compiled(tiny())
    monitor = StepTimeMonitor(report=events.append, lasting_seconds=100 * seconds)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=tick), monitor]
    with (
        mock.patch("macml.callbacks.step_time.time", clock),
        mock.patch.object(MachineLoad, "others", return_value=0),
    ):
        model.fit(data, shuffle=False, verbose=0, callbacks=callbacks)
    return [event for event in events if "has gone" in str(event)]


def test_errors_are_located_in_their_layer():
    with device.switched(spurious_shape=True):
        nested = keras.Sequential([keras.Input((8,)), mlp()])
        fault = error_of(nested)
    assert (fault.op, fault.layers, fault.in_update) == ("Relu", ("first",), False)
    assert with_alike(fault).layers[0] == "first" and "second" in with_alike(fault).layers
    with device.switched(unfused_error=True):
        fault = error_of(tiny())
    assert fault.in_update and not fault.layers
    words = [keras.Input((8,)), layers.Embedding(4, 2, name="words"), layers.GlobalAveragePooling1D()]
    assert error_of(keras.Sequential(words)).layers == ("words",)
    fault = error_of(
        keras.Sequential([keras.Input((8,)), layers.Reshape((8, 1)), layers.LSTM(2, name="memory")])
    )
    assert fault.recurrent and fault.layers == ("memory",)
    fault = error_of(integer_sum((8,), 2))
    assert (fault.op, fault.dtype, fault.made_by_arithmetic_pass) == ("AddN", "int64", True)


def test_ops_with_no_gpu_kernel_are_listed_by_layer():
    events = []
    model = compiled(
        keras.Sequential([keras.Input((8,)), layers.Dense(2, name="dense"), layers.ReLU(name="relu")])
    )
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[PlacementMonitor(report=events.append)])
    (found,) = events
    assert found.layers == ("dense", "relu")
    assert "MatMul" in found.cpu_ops["dense"] and "relu" not in found.cpu_ops
    monitor = PlacementMonitor()
    with pytest.warns(RuntimeWarning, match=r"dense \(.*MatMul"):
        model.predict(X, verbose=0, callbacks=[monitor])
    assert monitor.summary().startswith("dense: ")


def test_a_slow_device_is_a_fault():
    (fault,) = faults(findings_on_slowing(tf.data.Dataset.from_tensors((X, Y)).repeat(200), seconds=1.0))
    assert (fault.kind, fault.began_fast, fault.seconds_per_step) == (FaultKind.SLOW, True, 20.0)


def test_a_slow_input_pipeline_is_not():
    def load(index):
        x = X + tf.cast(index, tf.float32) / 1000
        return tf.cond(index < 115, lambda: x, lambda: slow.call(x)), Y

    slow = Crunch(100)
    (notice,) = findings_on_slowing(tf.data.Dataset.range(200).map(load), seconds=0.0002)
    assert "input pipeline has slowed" in notice.text


def test_a_fast_leak_is_stopped_short_of_the_limit():
    model, events = tiny(), []
    model.jit_compile = False
    model.predict(X[:8], verbose=0)
    limit = footprint_mb(os.getpid()) + 900
    monitor = MemoryMonitor(limit, report=events.append)
    with device.switched(leak={"relu": 1, "amount": 75}):
        for _ in range(12):
            if not faults(events):
                model.predict(X[:8], verbose=0, callbacks=[monitor])
    assert [fault.kind for fault in faults(events)] == [FaultKind.LEAK]
    assert limit - 400 < footprint_mb(os.getpid()) < limit
    assert any(isinstance(event, Notice) and "run out near step" in event.text for event in events)


def test_device_memory_is_sampled_where_tensorflow_counts_it():
    events = []
    with mock.patch.object(tf.config.experimental, "get_memory_info", return_value={"current": 3 << 20}):
        compiled(tiny()).fit(X, Y, verbose=0, callbacks=[MemoryMonitor(report=events.append)])
    assert events[0] == DeviceMemorySampled(step=1, megabytes=3.0)


def test_a_healthy_run_raises_no_alarm():
    monitors = [StepTimeMonitor(), MemoryMonitor()]
    model = compiled(tiny())
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        history = model.fit(X, Y, epochs=3, validation_data=(X, Y), verbose=0, callbacks=monitors).history
        loss = model.evaluate(X, Y, verbose=0, callbacks=monitors)
    assert loss == pytest.approx(history["val_loss"][-1])


def test_the_fused_updates_match_the_cpus():
    adam = {"beta1_power": 0.9, "beta2_power": 0.99, "lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 1e-7}
    rms = {"lr": 0.1, "rho": 0.9, "epsilon": 1e-7}
    table = {
        "GradientDescent": ("var", {"alpha": 0.1}),
        "KerasMomentum": ("var accum", {"lr": 0.1, "momentum": 0.9, "use_nesterov": True}),
        "Adam": ("var m v", adam),
        "AdamWithAmsgrad": ("var m v vhat", adam),
        "RMSProp": ("var ms mom", rms | {"momentum": 0.5}),
        "CenteredRMSProp": ("var mg ms mom", rms | {"momentum": 0.5}),
        "Adagrad": ("var accum", {"lr": 0.1}),
        "AdagradV2": ("var accum", {"lr": 0.1, "epsilon": 1e-7}),
        "Adadelta": ("var accum accum_update", rms),
    }
    for name, (slots, settings) in table.items():
        op, results = f"ResourceApply{name}", []
        for place in ("/CPU:0", "/GPU:0"):
            with tf.device(place):
                variables = {slot: tf.Variable(np.full_like(X, 0.1)) for slot in slots.split()}
                handles = {slot: variable.handle for slot, variable in variables.items()}
                for gradient in (X, X[::-1] / 2):
                    given = {"delta" if name == "GradientDescent" else "grad": gradient}
                    getattr(tf.raw_ops, op)(**handles, **settings, **given)
            results.append(values(variables.values()))
        assert calls()[op] == 2, op
        np.testing.assert_allclose(*results, atol=1e-5, err_msg=op)
