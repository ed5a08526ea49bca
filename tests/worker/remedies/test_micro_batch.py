import numpy as np
import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def model_of(*middle):
    import keras

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(4, activation="tanh", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((3,)), dense, *middle, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05, clipnorm=0.1), "mse", metrics=["mae"])
    return model


def test_uneven_parts_and_a_short_last_batch_give_the_same_weights_and_scores():
    from macml.runner.worker.remedies import micro_batch

    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    data = {
        "x": x,
        "y": x.sum(axis=1, keepdims=True),
        "sample_weight": np.abs(x[:, 0]),
        "batch_size": 10,
        "verbose": 0,
    }
    whole, split = model_of(), model_of()
    micro_batch.install(split, 4)
    losses = [model.fit(**data, epochs=3, shuffle=False).history["loss"] for model in (whole, split)]

    assert int(split.optimizer.iterations.numpy()) == 12
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    np.testing.assert_allclose(split.evaluate(**data), whole.evaluate(**data), rtol=1e-5)
    for ours, theirs in zip(split.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_batch_normalization_makes_it_opt_in():
    import keras

    from macml.runner.worker.remedies.micro_batch import why_inexact

    assert why_inexact(model_of()) is None
    assert "BatchNormalization" in why_inexact(model_of(keras.layers.BatchNormalization()))
