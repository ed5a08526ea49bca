"""What is compared, what counts as agreement, and what is watched. test_on_device.py runs this."""

import threading
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import torch
from worker.guard.fake_backend import RecordingLink

from device import mps
from macml.callbacks import events as e
from macml.runner.policy.plan import Plan
from macml.runner.records.job import Job, Settings
from macml.runner.worker.backends.torch.agreement import find_difference
from macml.runner.worker.backends.torch.backend import TorchBackend
from macml.runner.worker.backends.torch.copied_call import CopiedCall, Outcome
from macml.runner.worker.backends.torch.model_step import TorchStep
from macml.runner.worker.backends.torch.op_facts import facts_of
from macml.runner.worker.backends.torch.users_code import runs_the_same_ops
from macml.runner.worker.guard.attempt import Guard

aten = torch.ops.aten
X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


@pytest.fixture(scope="module", autouse=True)
def guard(tmp_path_factory):
    facts = {"after_fault": False, "seconds_to_last_fault": 0.0, "race": False, "threads": 1}
    job = Job("function", {}, "single ops", Settings())
    guard = Guard(
        RecordingLink(), SimpleNamespace(job=job, folder=tmp_path_factory.mktemp("run"), plan=Plan(), **facts)
    )
    TorchBackend(guard)
    return guard


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def copied(op, *args, **kwargs):
    facts = facts_of(op)
    return CopiedCall(facts, facts.name_arguments(args, kwargs))


def difference(call, result):
    return find_difference(call, Outcome(call.facts, result, call.arguments), call.run_on_cpu())


def test_a_sum_whose_terms_cancel_may_be_rounded_otherwise_but_not_wrong():
    terms = torch.randn(512, 16)
    terms -= terms.mean(0)
    call = copied(aten.sum.dim_IntList, terms, [0])
    assert difference(call, terms.flip(0).cumsum(0)[-1]) is None
    assert difference(call, terms[1:].sum(0)) is not None


def test_a_huge_mask_hides_no_error_in_the_other_values():
    scores = torch.randn(16, 16)
    mask = torch.zeros(16, 16)
    mask[:, :4] = -1e9
    assert difference(copied(aten.add.Tensor, scores, mask), 1.02 * scores + mask) is not None


def test_nan_is_wrong_only_where_the_cpu_has_a_number():
    values = torch.tensor([1.0, -1.0, 4.0])
    call = copied(aten.sqrt.default, values)
    assert difference(call, torch.tensor([1.0, 0.0, 2.0])) is None
    assert "nan" in difference(call, torch.tensor([torch.nan, torch.nan, 2.0]))


def test_a_tie_may_go_either_way_but_another_place_may_not():
    call = copied(aten.argmax.default, torch.tensor([[3.0, 1.0, 3.0]]), 1)
    assert [difference(call, torch.tensor([place])) is None for place in (0, 1, 2, 7)] == [
        True,
        False,
        True,
        False,
    ]


def test_the_references_for_ops_that_only_mps_has_equal_autograd():
    x = torch.randn(2, 3, 6, 6, requires_grad=True)
    weight = torch.randn(5, 6, requires_grad=True)
    bias = torch.randn(5, requires_grad=True)
    output = torch.nn.functional.linear(x, weight, bias)
    gradient = torch.randn_like(output)
    found = copied(aten.linear_backward.default, x, gradient, weight, [True] * 3).run_on_cpu().result
    torch.testing.assert_close(found, torch.autograd.grad(output, (x, weight, bias), gradient))

    output = torch.nn.functional.max_pool2d(x, 2)
    gradient = torch.randn_like(output)
    found = copied(aten.max_pool2d_backward.default, gradient, x, [2, 2]).run_on_cpu().result
    torch.testing.assert_close(found, torch.autograd.grad(output, x, gradient)[0])

    mask = torch.ones(6, 6).tril().bool()
    found = copied(aten._scaled_dot_product_attention_math_for_mps.default, x, x, x, mask).run_on_cpu().result
    torch.testing.assert_close(found[0], torch.nn.functional.scaled_dot_product_attention(x, x, x, mask))


def test_a_pinned_op_writes_into_its_arguments_as_the_cpu_does(guard):
    """The test device's own BatchNorm forgets to update its running mean."""
    pins = guard.backend._ops.pins
    assert pins.add_by_name("aten.native_batch_norm.default") and pins.add_by_name("aten.addcmul_.default")
    assert not (pins.add_by_name("dense_1") or pins.add_by_name("aten.copy_.default"))
    ends = []
    for device in ("cpu", "mps"):
        layer = torch.nn.BatchNorm1d(4, device=device)
        output = layer(torch.tensor(X, device=device)).detach()
        output.T[1:].addcmul_(torch.ones(8, device=device), torch.ones(8, device=device))
        ends.append((output.cpu(), layer.running_mean.cpu()))
    torch.testing.assert_close(*ends)


class Late(keras.layers.Layer):
    """Runs a ReLU only from its 30th call on."""

    calls = 0

    def call(self, x):
        self.calls += 1
        return keras.ops.relu(x) if self.calls > 30 else x


def test_only_keras_own_steady_code_counts_as_a_routine():
    def compiled(*middle, **optimizer):
        model = keras.Sequential([keras.Input((4,)), *middle, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(**optimizer), "mse", metrics=["mae"])
        return model

    assert runs_the_same_ops(compiled(keras.layers.Dense(2, "relu"), keras.layers.Dropout(0.1)))
    assert not runs_the_same_ops(compiled(Late()))
    assert not runs_the_same_ops(compiled(keras.layers.Lambda(lambda x: x)))
    assert not runs_the_same_ops(compiled(keras.layers.Dense(2, lambda x: x)))
    assert not runs_the_same_ops(compiled(gradient_accumulation_steps=32))


def test_an_op_that_the_users_layer_first_runs_late_is_compared_and_mended(guard):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Late()])
    with mps.switched(wrong_relu="always"):
        lowest = [float(model(X).detach().min()) for _ in range(40)]
    assert (lowest[0] < 0, lowest[-9:], guard.link.evidence) == (True, [0] * 9, [])
    assert guard.plan.pinned_layers == {"aten.relu.default"}


@pytest.mark.parametrize(
    ("layer", "is_hidden"), [(Late, True), (lambda: keras.layers.Lambda(lambda x: 2 * x), False)]
)
def test_a_step_that_changes_a_value_in_python_is_known_to_depend_on_more_than_a_checkpoint(
    guard, layer, is_hidden
):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), layer()])
    model.compile("sgd", "mse")
    model.make_train_function()
    step = TorchStep(guard.backend, model, "train", model.train_function)
    for _ in range(3):
        step([(X, X)])
    assert step.has_shown_hidden_state is is_hidden


def test_a_compiled_function_runs_op_by_op_and_a_line_says_so(guard):
    guard.checks.verify()
    assert torch.compile(lambda x: x.cosh())(torch.zeros(3, device="mps")).tolist() == [1, 1, 1]
    assert guard.checks.verify() and "aten.cosh.default" in guard.link.of_kind(e.ParityChecked)[-1].compared
    assert "torch.compile is not used" in guard.link.of_kind(e.Notice)[-1].text


def test_a_steady_layer_and_its_backward_pass_soon_run_unwatched(guard):
    layer = keras.layers.Dense(4, "tanh")
    before = guard.backend._watcher.unwatched_runs
    for _ in range(40):
        layer(X).sum().backward()
    assert guard.backend._watcher.unwatched_runs - before > 50


def test_a_gradient_that_a_change_of_frozen_layers_calls_for_is_compared_at_once(guard):
    first, second = keras.layers.Dense(3, "softsign"), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((4,)), first, second])
    model.compile("sgd", "mse")
    model.make_train_function()
    model.optimizer.build(model.trainable_weights)
    step = TorchStep(guard.backend, model, "train", model.train_function)
    first.trainable = False
    for _ in range(20):
        step([(X, X[:, :3])])
    guard.checks.verify()
    first.trainable, second.trainable = True, False  # As many weights are trained as before.
    step([(X, X[:, :3])])
    assert "aten.sgn.default" not in guard.link.of_kind(e.ParityChecked)[-1].compared
    assert guard.checks.verify() and "aten.sgn.default" in guard.link.of_kind(e.ParityChecked)[-1].compared


def test_the_op_of_a_layer_that_is_added_to_a_model_in_use_is_compared_at_once(guard):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    for _ in range(20):
        model(X)
    guard.checks.verify()
    model.add(keras.layers.Activation("softplus"))
    model(X)
    assert guard.checks.verify()
    assert "aten.softplus.default" in guard.link.of_kind(e.ParityChecked)[-1].compared


def test_a_change_of_type_is_gpu_work_only_on_the_way_back_from_the_gpu(guard):
    guard.checks.verify()
    labels = torch.arange(4).to("mps", torch.int32)
    assert not guard.checks.has_unchecked_work
    assert labels.to("cpu", torch.float32).tolist() == [0, 1, 2, 3]
    assert guard.checks.has_unchecked_work


def test_a_sample_that_compares_nothing_does_not_shorten_the_longest_stretch(guard):
    schedule = guard.checks.schedule
    schedule.take_longest_stretch()
    for _ in torch.utils.data.DataLoader(range(40)):
        schedule.count_steps(1, None)
    assert schedule.take_longest_stretch() == 40


def test_the_users_own_error_is_raised_as_it_is(guard):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.ones(2, 3, device="mps") @ torch.ones(2, 3, device="mps")
    assert guard.link.faults == []


def test_arithmetic_on_another_thread_is_reported_but_reading_a_loss_is_not(guard):
    loss = torch.ones((), device="mps")
    for work, faults in ((loss.item, []), (loss.exp, ["unchecked"])):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert guard.link.faults == faults
    assert "another thread" in guard.link.evidence[0]
