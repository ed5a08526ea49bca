"""The Metal-shaped device against the CPU. test_metal_shape.py runs these."""

import importlib.metadata
import os
import platform
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import device
from device import kernel_table
from macml.runner import machine

RNG = np.random.default_rng(0)
SEQUENCES = tf.constant(RNG.normal(size=(3, 5, 2)), tf.float32)
MASK = tf.sequence_mask([5, 2, 3])


def calls(op):
    return device.kernel_calls(Path(os.environ["TEST_DEVICE_STATE"])).get(op, 0)


def cudnn_calls():
    return calls("CudnnRNN") + calls("CudnnRNNV3")


def outputs_and_gradients(run, layer):
    with tf.GradientTape() as tape:
        tape.watch(SEQUENCES)
        outputs = run(SEQUENCES)
        loss = sum(tf.reduce_sum(tf.sin(output)) for output in outputs)
    gradients = tape.gradient(loss, [SEQUENCES, *layer.trainable_weights])
    return np.concatenate([np.ravel(tensor) for tensor in [*outputs, *gradients]])


def gap_to_the_generic_loop(kind, mask):
    """Keras's RNN around the same cell never uses CudnnRNN."""
    options = {"return_sequences": True, "return_state": True, "zero_output_for_mask": True}
    layer = kind(4, bias_initializer="random_normal", **options)
    layer(SEQUENCES)
    before = cudnn_calls()
    got = outputs_and_gradients(lambda x: layer(x, mask=mask), layer)
    assert cudnn_calls() > before
    loop = keras.layers.RNN(layer.cell, **options)
    return np.abs(got - outputs_and_gradients(lambda x: loop(x, mask=mask), layer)).max()


def test_every_row_of_the_table_is_a_kernel():
    missing = kernel_table.recorded() - kernel_table.registered()
    assert {row.split()[0] for row in missing} == {kernel_table.DEFINED_BY_METAL}, missing


def test_recurrent_kernels_agree_with_keras():
    for kind in (keras.layers.LSTM, keras.layers.GRU):
        for mask in (None, MASK):
            assert gap_to_the_generic_loop(kind, mask) < 1e-4, (kind, mask)


def test_masks_are_ignored_on_request():
    with device.switched(ignore_masks=True):
        assert gap_to_the_generic_loop(keras.layers.LSTM, None) < 1e-4
        assert gap_to_the_generic_loop(keras.layers.LSTM, MASK) > 0.01


def test_a_conv_net_trains_on_the_gpu_without_xla():
    layers = [keras.layers.Conv2D(2, 3, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *layers])
    model.compile(keras.optimizers.Adam(), "mse")
    model.fit(RNG.normal(size=(8, 4, 4, 1)), np.zeros(8), verbose=0)
    assert all(calls(op) for op in ("Conv2D", "Conv2DBackpropFilter", "MatMul", "Relu", "steps"))


def test_the_faulty_kernels_stand_in_for_their_rows():
    dense = keras.layers.Dense(3, activation="relu", kernel_initializer="ones", bias_initializer="ones")
    x = -tf.ones((2, 3))
    assert np.min(dense(x)) == 0
    with device.switched(wrong_relu=True):
        assert np.min(dense(x)) == -2
    with device.switched(bad_fusion=True):
        assert np.min(tf.function(lambda x: dense(x))(x)) == -2


def test_only_keras_and_macml_see_a_mac():
    assert (machine.stack()["os"], machine.stack()["chip"]) == ("macOS 15.1", "arm64")
    assert (importlib.metadata.version("tensorflow-metal"), platform.system()) == ("1.2.0", "Linux")
