"""What the guard may expect of any back end. test_contract.py runs this once for each, on its test device."""

import contextlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
from worker.guard.fake_backend import RecordingLink

from macml.callbacks import events as e
from macml.runner.policy.plan import Plan
from macml.runner.records.job import Job, Settings
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 4)).astype("float32"), RANDOM.normal(size=(8, 1)).astype("float32")


class OnTensorFlow:
    """How the contract's tests start a back end, make a step on it, and make its device wrong."""

    plan = Plan("gpu", ("fusion_off",))
    is_eager = False

    def start(self, guard):
        from macml.runner.worker.backends.tensorflow.backend import TensorFlowBackend

        TensorFlowBackend(guard).configure_keras()

    def training_step(self, guard, model):
        import tensorflow as tf

        from macml.runner.worker.backends.tensorflow.model_step import ModelStep

        model.make_train_function()
        step = ModelStep(guard, model, "train", model.train_function)
        return lambda x, y: step(iter(tf.data.Dataset.from_tensors((x, y))))

    def wrong_relu(self):
        import device

        return device.switched(wrong_relu=True)


class UnderMlx(OnTensorFlow):
    plan = Plan("gpu", ("mlx",))

    def wrong_relu(self):
        pytest.skip("MLX's faults cannot be switched on in mid-run. test_mlx.py starts it with them.")


class OnTorch:
    plan = Plan("gpu")
    is_eager = True

    def start(self, guard):
        os.environ["KERAS_BACKEND"] = "torch"
        from macml.runner.worker.backends.torch.backend import TorchBackend

        TorchBackend(guard)

    def training_step(self, guard, model):
        from macml.runner.worker.backends.torch.model_step import TorchStep

        model._symbolic_build(data_batch=(X, Y))  # As `fit` does.
        model.make_train_function()
        step = TorchStep(guard.backend, model, "train", model.train_function)
        return lambda x, y: step([(x, y)])

    def wrong_relu(self):
        from device import mps

        return mps.switched(wrong_relu="always")


BACKENDS = {"tensorflow": OnTensorFlow, "mlx": UnderMlx, "torch": OnTorch}
UNDER_TEST = BACKENDS[os.environ["BACKEND_UNDER_TEST"]]()


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    job = Job("function", {}, "the contract", Settings())
    facts = {"after_fault": False, "seconds_to_last_fault": 0.0, "race": False, "threads": 1}
    folder = tmp_path_factory.mktemp("run")
    guard = Guard(RecordingLink(), SimpleNamespace(job=job, folder=folder, plan=UNDER_TEST.plan, **facts))
    UNDER_TEST.start(guard)
    return guard


@pytest.fixture
def training(guard):
    """A fresh model with dropout, and a function that makes one guarded step of it and returns the loss."""
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    guard.prepare_model(model, "train")
    run = UNDER_TEST.training_step(guard, model)

    def step(rows=8):
        logs = EvalSteps(guard).run_step(
            lambda: run(X[:rows], Y[:rows]), Activity.STEP, eager=UNDER_TEST.is_eager
        )
        guard.checks.sample_after_step()
        return float(logs["loss"])

    return model, step


def test_it_reports_its_device_and_its_libraries(guard):
    applied = guard.link.of_kind(e.PlanApplied)[-1]
    assert (applied.device, "keras" in applied.versions) == ("gpu", True)


def test_a_step_is_unverified_until_a_check_has_covered_it(guard, training):
    _, step = training
    step()
    step(rows=3)
    assert (guard.checks.has_unchecked_work, guard.link.trust.verified) == (True, False)
    assert guard.checks.verify()
    assert (guard.checks.has_unchecked_work, guard.link.trust.verified, guard.link.faults) == (
        False,
        True,
        [],
    )


def test_the_guards_own_work_is_not_taken_for_the_jobs(guard, training):
    model, step = training
    step()
    guard.checks.verify()
    with guard.checks.checking_scope():
        model(X)
    assert not guard.checks.has_unchecked_work


def test_a_state_that_is_written_back_repeats_the_same_steps(guard, training):
    model, step = training
    step()
    state = guard.backend.read_state(model)
    first = [step(), step()]
    guard.checks.verify()
    guard.backend.write_state(model, state)
    assert [step(), step()] == first
    assert all(isinstance(array, np.ndarray) for array in state.values())


def test_checks_and_races_leave_the_state_alone(guard, training):
    model, step = training
    step()
    before = guard.backend.read_state(model)
    guard.checks.verify()
    with (
        guard.checks.checking_scope(),
        contextlib.closing(guard.backend.start_rivals(model, (X, Y), 60)) as rivals,
    ):
        assert 0 < rivals.seconds_per_step("cpu") < 60
    np.testing.assert_equal(guard.backend.read_state(model), before)


def test_it_counts_rows_and_notices_weights_that_are_not_finite(guard, training):
    model, step = training
    step()
    guard.checks.verify()
    assert (guard.backend.count_rows((X, Y)), guard.backend.weights_are_finite(model)) == (8, True)
    model.weights[1].assign(np.full(16, np.nan, "float32"))
    assert not guard.backend.weights_are_finite(model)
    assert not guard.backend.weights_are_finite(model, guard.backend.read_state(model))


def test_a_kernel_that_turns_wrong_is_reported(guard, training):
    """It comes last, since a guard that has met a wrong result stays unverified."""
    _, step = training
    step()
    guard.checks.verify()
    with UNDER_TEST.wrong_relu():
        step()
        guard.checks.verify()
    assert (set(guard.link.faults), guard.link.trust.verified) == ({"wrong_result"}, False)
