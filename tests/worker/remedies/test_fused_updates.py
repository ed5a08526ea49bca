"""`legacy_optimizer`, step for step against the optimizer that it replaces."""

import numpy as np
import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "clipnorm": 0.5}),
    ("Adam", {"beta_1": 0.8, "epsilon": 1e-3, "global_clipnorm": 0.5}),
    ("Adam", {"amsgrad": True, "use_ema": True}),
    ("AdamW", {"weight_decay": 0.1, "clipvalue": 0.2}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {"epsilon": 1e-2}),
    ("Adadelta", {}),
]


@pytest.fixture
def install():
    from macml.callbacks.patching import take_all_off
    from macml.runner.policy.plan import Plan
    from macml.runner.worker.remedies import effects

    yield lambda: effects.apply(Plan(remedies=("legacy_optimizer",)))
    take_all_off()


def trajectory(optimizer, switch=None, eagerly=False):
    """Two weights after each of 30 steps, and the ops of the last. One weight has a sparse gradient."""
    import keras
    import tensorflow as tf

    from macml.runner.worker.remedies.rewrites import choose_graph

    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Embedding(5, 2), keras.layers.Dense(1, use_bias=False)]
    )
    model.set_weights(
        [np.linspace(-1, 1, weight.size).reshape(weight.shape) for weight in model.get_weights()]
    )
    if getattr(optimizer, "weight_decay", None):
        optimizer.exclude_from_weight_decay(var_names=["embeddings"])

    def step(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(tokens) - 1) ** 2)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )

    compiled, weights = tf.function(step), []
    for index, tokens in enumerate(np.random.default_rng(0).integers(5, size=(30, 4, 3))):
        if switch and index == 10:
            switch()
            compiled = tf.function(lambda tokens: step(tokens))
        step(tokens) if eagerly else compiled(tokens)
        weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    graph = choose_graph(compiled.get_concrete_function(tokens), [tf.constant(tokens)]).graph
    return np.array(weights), {op.type for op in graph.get_operations()}


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_a_switch_in_mid_run_changes_no_step(install, name, settings):
    import keras

    def made():
        rate = keras.optimizers.schedules.CosineDecay(1.0 if name == "Adadelta" else 0.05, 40)
        return getattr(keras.optimizers, name)(rate, **settings)

    expected, stock_ops = trajectory(made())
    switched, ops = trajectory(made(), switch=install)
    assert any(op.startswith("ResourceApply") for op in ops - stock_ops)
    assert "StatefulPartitionedCall" not in ops
    assert np.abs(expected[-1] - expected[10]).max() > 1e-4
    np.testing.assert_allclose(switched, expected, atol=1e-5)


def test_the_fused_adams_early_steps_are_no_longer_than_keras_own(install):
    """A bias of 6e-6 is far below any bound on rounding, but it moves every weight the same way."""
    import keras
    import tensorflow as tf

    def distance_moved():
        weight = tf.Variable(tf.zeros(1000))
        optimizer = keras.optimizers.Adam(0.1)
        for _ in range(5):
            optimizer.apply_gradients([(tf.linspace(1.0, 2.0, 1000), weight)])
        return weight.numpy().astype(float).mean()

    expected = distance_moved()
    install()
    assert distance_moved() == pytest.approx(expected, rel=1.5e-6)


def test_it_is_what_the_true_legacy_adam_computes(install):
    import keras

    from macml.callbacks.keras_compat import KERAS_3

    if KERAS_3:
        pytest.skip("Keras 3 has no legacy optimizers")
    expected, _ = trajectory(keras.optimizers.legacy.Adam(0.05))
    install()
    np.testing.assert_allclose(trajectory(keras.optimizers.Adam(0.05))[0], expected, atol=1e-5)


def test_an_optimizer_with_an_update_of_its_own_is_left_alone():
    import keras

    from macml.runner.worker.remedies.fused_updates import why_unfit

    assert why_unfit(keras.optimizers.AdamW()) is None
    assert "Nadam" in why_unfit(keras.optimizers.Nadam())


def test_a_subclass_with_a_rate_for_each_layer_keeps_its_maths(install):
    import keras

    from macml.callbacks.keras_compat import KERAS_3

    class Layerwise(keras.optimizers.Adam):
        def update_step(self, gradient, variable, *rate):
            scale = 1.0 if variable.shape[-1] == 1 else 0.001
            self.beta_1 = 0.9 * scale
            super().update_step(gradient, variable, *(one * scale for one in rate))

    options = {} if KERAS_3 else {"jit_compile": False}
    expected, _ = trajectory(Layerwise(0.05, **options))
    install()
    np.testing.assert_array_equal(trajectory(Layerwise(0.05, **options))[0], expected)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_fused_update_that_differs_from_kerass_is_left_out(install, monkeypatch, eagerly):
    import keras

    from macml.runner.worker.remedies import fused_updates

    def made():
        return keras.optimizers.SGD(0.05, momentum=0.37)

    expected, _ = trajectory(made())
    monkeypatch.setattr(fused_updates._Update, "settings", lambda update, **_: {"momentum": 0.9})
    install()
    np.testing.assert_allclose(trajectory(made(), eagerly=eagerly)[0], expected, atol=1e-6)
