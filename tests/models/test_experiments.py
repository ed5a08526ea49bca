import subprocess
import sys

import numpy as np
import pytest
from data import samples
from models.shipped import DATA, JOBS

import device
from harness import environment

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]


def test_every_experiment_and_model_takes_a_step_on_metal_with_no_fault(tmp_path):
    env = environment(tmp_path, {"metal": True})
    done = subprocess.run([sys.executable, "-m", "models.shipped"], env=env, capture_output=True, text=True)
    assert done.stdout.count("stepped: ") == len(JOBS), done.stdout + done.stderr[-3000:]
    calls = device.kernel_calls(tmp_path / "device-state")
    assert all(calls.get(op) for op in ("Conv2DBackpropFilter", "CudnnRNNBackpropV3", "GatherV2"))


def test_resnet_20_has_the_papers_size_and_decay(tmp_path):
    model = samples.assembled("+experiment=resnet_cifar", *DATA["resnet_cifar"](tmp_path)).model
    assert round(model.count_params() / 1e6, 2) == 0.27
    squares = sum(np.square(layer.kernel).sum() for layer in model.layers if hasattr(layer, "kernel"))
    assert float(sum(model.losses)) == pytest.approx(1e-4 / 2 * squares, rel=1e-3)


def test_the_first_layer_of_cifar_fast_whitens_real_images():
    import keras

    assembly = samples.assembled("model=whitened_cnn")
    whiten = keras.Model(assembly.model.input, assembly.model.get_layer("whiten").output)
    x = np.concatenate([batch[0] for batch in assembly.validation.sample(10)])
    features = np.asarray(whiten(x)).reshape(-1, 8)[:, :4]
    np.testing.assert_allclose(features.T @ features / len(features), np.eye(4), atol=0.1)


@pytest.mark.parametrize(("activation", "spread"), [("relu", 0.25), ("gelu", 1.0)])
def test_the_whitened_cnn_hands_gelu_inputs_of_unit_spread(activation, spread):
    import keras

    assembly = samples.assembled("model=whitened_cnn", f"model.activation={activation}")
    before = keras.Model(assembly.model.input, assembly.model.get_layer(f"block1_a_{activation}").input)
    x = np.concatenate([batch[0] for batch in assembly.validation.sample(10)])
    assert np.std(before(x, training=True)) == pytest.approx(spread, rel=0.05)


def test_pretrained_weights_get_their_own_preprocessing(tmp_path):
    import keras

    weights = tmp_path / "base.weights.h5"
    base = keras.applications.VGG16(include_top=False, weights=None, input_shape=(32, 32, 3), pooling="avg")
    base.save_weights(weights)
    data = ("data=images", f"data.root={samples.write_images(tmp_path / 'pets', side=32)}")
    assembly = samples.assembled(*data, "model=application", "model.name=VGG16", f"model.weights={weights}")
    x, model = assembly.train.sample(1)[0][0], assembly.model
    expected = model.get_layer("output")(base(keras.applications.vgg16.preprocess_input(x * 255)))
    np.testing.assert_allclose(model(x), expected, rtol=1e-3, atol=1e-5)
    assert len(model.trainable_weights) == 2
