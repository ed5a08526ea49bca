"""What makes the CPU faster must leave the maths alone."""

import numpy as np
import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]

X = np.random.default_rng(0).normal(2, 3, (70, 4, 4, 3)).astype("float32")
Y = np.arange(70, dtype="int32") % 2


def model_and_batches():
    import keras

    from macml.callbacks.keras_compat import start_afresh
    from macml.runner.data.batching.array_batches import ArrayBatches

    start_afresh(0)
    middle = [
        keras.layers.Conv2D(4, 3),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.Dropout(0.3),
    ]
    model = keras.Sequential(
        [keras.Input(X.shape[1:]), *middle, keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.compile(
        keras.optimizers.SGD(0.05, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    return model, ArrayBatches((X, Y), np.arange(70), 8, shuffle=True)


def weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def after_bursts(*counts):
    from macml.runner.worker.backends.tensorflow.bursts import Bursts

    model, batches = model_and_batches()
    loop, done = Bursts(model, batches, training=True), 0
    for count in counts:
        made, logs = loop.run(0, done, count)
        done += made
    assert done == 9
    return weights(model), logs["loss"]


def test_bursts_and_the_fused_batch_norm_train_as_keras_does(request):
    from macml.callbacks.comparing import gradient_marks
    from macml.callbacks.patching import take_all_off
    from macml.runner.worker.remedies import rewrites
    from macml.runner.worker.remedies.tuning import fused_batch_norm

    model, batches = model_and_batches()
    (loss,) = model.fit(batches.dataset(0), verbose=0, shuffle=False).history["loss"]
    request.addfinalizer(take_all_off)
    gradient_marks.install()
    rewrites.install()
    fused_batch_norm.install()
    at_once, in_pieces = after_bursts(100), after_bursts(1, 3, 5)
    np.testing.assert_allclose(at_once[0], weights(model), atol=1e-4)
    assert at_once[1] == pytest.approx(loss, rel=1e-4)
    np.testing.assert_array_equal(in_pieces[0], at_once[0])


def test_a_per_batch_callback_sees_every_batch():
    import keras

    from macml.runner.worker.backends.tensorflow.bursts import can_run_in_bursts

    model, _ = model_and_batches()
    assert can_run_in_bursts(
        model, [keras.callbacks.EarlyStopping(), keras.callbacks.LambdaCallback(on_epoch_end=print)]
    )
    assert not can_run_in_bursts(model, [keras.callbacks.TerminateOnNaN()])
    assert not can_run_in_bursts(model, [keras.callbacks.LambdaCallback(on_train_batch_end=print)])


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_logged_rate_follows_a_schedule_and_an_epochs_callback(scheduled):
    import keras

    from macml.runner.worker.backends.tensorflow.keras_step import LearningRate

    model, batches = model_and_batches()
    if scheduled:
        model.compile(
            keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.05, 9, 0.5)), model.loss
        )
    rate = LearningRate(model, changed_by_callbacks=False)
    assert rate.now(epoch=0) == pytest.approx(0.05)
    model.fit(batches.dataset(0), verbose=0, shuffle=False)
    if not scheduled:
        model.optimizer.learning_rate = 0.025
    assert rate.now(epoch=int(not scheduled)) == pytest.approx(0.025, rel=0.1)
