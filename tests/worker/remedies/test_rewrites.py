"""Every rewrite for speed against stock Keras, on hostile inputs. Plain Keras in this process has the right numbers."""

import logging
import random

import numpy as np
import pytest

from macml.callbacks.patching import take_all_off, wrap
from macml.runner.policy.plan import Plan

pytestmark = pytest.mark.tensorflow
TUNED = Plan(remedies=("gpu_tuning", "pack_masks"))
OPTIMIZERS = [
    ("Adam", {}),
    ("AdamW", {"weight_decay": 0.1, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {}),
    ("Adadelta", {}),
]


@pytest.fixture
def tune():
    """Turns the rewrites on, and returns the set that then gathers the ops of every graph that really runs."""
    import keras
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    from macml.runner.worker.remedies import effects

    ops = set()

    def note_ops(stock, function, *args, **kwargs):
        ops.update(op.type for op in function.graph.get_operations())
        return stock(function, *args, **kwargs)

    def turn_on():
        wrap(ConcreteFunction, "_call_flat", note_ops)
        effects.apply(TUNED)
        return ops

    yield turn_on
    take_all_off()
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture
def told(caplog):
    from macml.runner.codec.messages import NOTICES

    NOTICES.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, NOTICES.name)
    yield caplog
    NOTICES.removeHandler(caplog.handler)


def padded_text(random, hostile):
    from keras import layers

    tokens = random.integers(1, 20, (200, 250))
    tokens[:, hostile * -250 or 250 :] = 0  # The row for padding is then looked up 50,000 times.
    return [layers.Embedding(20, 3), layers.GlobalAveragePooling1D()], tokens.astype("int32"), None


def images(random, hostile):
    from keras import layers

    pixels = random.normal(50 * hostile, 1, (1 if hostile else 4, 3, 3, 2)).astype("float32")
    convolution = layers.Conv2D(2, 2, use_bias=False, kernel_regularizer="l2")
    return [convolution, layers.BatchNormalization(), layers.Flatten()], pixels, "FusedBatchNormV3"


def series(random, hostile):
    import keras
    from keras import layers

    given = keras.Input((6, 2))
    mixed = layers.Conv1D(3, 2, dilation_rate=2, activation="tanh")(given)
    block = keras.Model(given, layers.MultiHeadAttention(1, 2, use_bias=False)(mixed, mixed))
    values = random.normal(0, 1 + 30 * hostile, (1 if hostile else 3, 6, 2)).astype("float32")
    return [block, layers.Flatten()], values, "BatchMatMulV2"


def masked_text(random, hostile):
    from keras import layers

    tokens = random.integers(1, 9, (3, 5)) * (random.random((3, 5)) > (2 if hostile else 0.3))
    kind = random.choice([layers.LSTM, layers.GRU])
    recurrent = kind(2, go_backwards=bool(random.integers(2)), return_sequences=True)
    stack = [layers.Embedding(9, 2, mask_zero=True), recurrent, layers.GRU(2)]
    return stack, tokens.astype("int32"), "Cumsum"


def train(build, seed, optimizer, loss_scale, policy):
    """Four steps, of which some meet the hostile batch. Returns the logs and how each variable has changed."""
    import keras

    keras.utils.set_random_seed(seed)
    keras.mixed_precision.set_global_policy(policy)
    random = np.random.default_rng(seed)
    stack, x, rewritten_op = build(random, False)
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *stack, keras.layers.Dense(3)])
    name, settings = optimizer
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    made = getattr(keras.optimizers, name)(0.01, **settings)
    model.compile(made, loss, loss_weights=[loss_scale], metrics=["accuracy"], jit_compile=False)
    before, logs = model.get_weights(), []
    for hostile in np.roll([False, False, True, True], seed):
        x = build(random, bool(hostile))[1]
        logs += model.train_on_batch(x, random.integers(3, size=len(x)))
    changes = [after - first for after, first in zip(model.get_weights(), before, strict=True)]
    return np.array(logs), changes, rewritten_op


def drawn_case(seed):
    draw = random.Random(seed)
    build = [padded_text, images, series, masked_text][seed % 4]
    optimizer = OPTIMIZERS[0] if seed == 0 else draw.choice(OPTIMIZERS)
    policy = "float32" if seed < 6 else ["mixed_float16", "mixed_bfloat16", "float32"][seed % 3]
    loss_scale = [1.0, 1e12, 1e-12, 1.0, 1e22, 1e-30][seed % 6] if policy == "float32" else 1.0
    marks = [pytest.mark.full] * (seed >= 7)
    name = f"{seed}-{build.__name__}-{optimizer[0]}-{loss_scale:g}-{policy}"
    return pytest.param(build, seed, optimizer, loss_scale, policy, marks=marks, id=name)


@pytest.mark.parametrize(
    ("build", "seed", "optimizer", "loss_scale", "policy"), [*map(drawn_case, range(24))]
)
def test_the_rewrites_train_as_stock_keras_does(tune, build, seed, optimizer, loss_scale, policy):
    import tensorflow as tf

    try:
        right_logs, right_changes, rewritten_op = train(build, seed, optimizer, loss_scale, policy)
    except tf.errors.InvalidArgumentError:
        # Keras's own RMSprop can fail on a row that is looked up many times. No rewrite may hide that.
        assert (build, optimizer[0]) == (padded_text, "RMSprop")
        tune()
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            train(build, seed, optimizer, loss_scale, policy)
        return
    ops = tune()
    logs, changes, _ = train(build, seed, optimizer, loss_scale, policy)
    tolerance = 1e-3 if policy == "float32" else 0.05
    np.testing.assert_allclose(logs, right_logs, rtol=tolerance)
    for ours, right in zip(changes, right_changes, strict=True):
        np.testing.assert_allclose(ours, right, atol=tolerance * np.abs(np.nan_to_num(right)).max() + 2e-7)
    if loss_scale == 1 and policy == "float32":
        assert any(op.startswith("ResourceApply") for op in ops)
        assert rewritten_op is None or rewritten_op in ops


def small_model(optimizer, *middle):
    import keras

    keras.utils.set_random_seed(0)
    normalise = keras.layers.BatchNormalization()
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), normalise, *middle, keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def weights_after_fit(model):
    x = np.random.default_rng(0).random((8, 2, 2, 1), "float32")
    model.fit(x, x.sum((1, 2)), batch_size=4, epochs=2, verbose=0, shuffle=False)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def test_only_the_rewrite_that_differs_is_left_out(tune, told):
    import keras

    def made():  # In float32, the op's 1 - beta_2 is a fifth too large.
        return small_model(keras.optimizers.Adam(0.01, beta_2=0.9999999))

    right = weights_after_fit(made())
    ops = tune()
    np.testing.assert_allclose(weights_after_fit(made()), right, atol=1e-6)
    assert ("FusedBatchNormV3" in ops, "ResourceApplyAdam" in ops) == (True, False)
    assert "optimizer update is left out" in told.text


def test_a_graph_that_cannot_be_compared_stays_stock(tune, told):
    import keras
    import tensorflow as tf

    class CallsPython(keras.layers.Layer):
        def call(self, x):
            return x + tf.ensure_shape(tf.numpy_function(lambda: np.float32(1), [], tf.float32), ())

    ops = tune()
    weights_after_fit(small_model("adam", CallsPython()))
    assert not ops & {"FusedBatchNormV3", "ResourceApplyAdam"}
    assert "could not be compared" in told.text


def test_the_second_trace_leaves_no_mark_on_the_users_code(tune, capsys):
    import keras
    import tensorflow as tf

    class Talkative(keras.layers.Layer):
        traces = 0

        def call(self, x):
            self.traces += 1
            print("tracing")
            return x * np.float32(np.random.rand()) + tf.random.normal(tf.shape(x))

    def outcome():
        layer = Talkative()
        weights = weights_after_fit(small_model("sgd", layer))
        return weights, (layer.traces, np.random.rand(), capsys.readouterr().out)

    right_weights, right_marks = outcome()
    ops = tune()
    weights, marks = outcome()
    assert "FusedBatchNormV3" in ops
    assert marks == right_marks
    np.testing.assert_allclose(weights, right_weights, atol=1e-6)
