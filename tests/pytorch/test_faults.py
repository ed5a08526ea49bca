"""Each fault of MPS once, end to end. The right numbers are those of plain Python on the CPU."""

import pytest
from pytorch.runs import SCRIPT, final_plan, guarded, on_the_cpu

from harness import mostly_full

OFTEN = "checkpoint.every_seconds=0.01"
# The model, the fault, and the op that is to be moved to the CPU.
MENDED_IN_PLACE = {
    "depthwise": ("cnn", "aten.convolution.default"),
    "wrong_relu": ("loop", "aten.relu.default"),
    "strided": ("mlp", "aten.threshold_backward.default"),
    "short_batch": ("attention", "aten.threshold_backward.default"),
    "missing": ("lstm", "aten.linalg_qr.default"),
}


def assert_right(run, losses, model, **variables):
    assert losses == pytest.approx(on_the_cpu(SCRIPT, model, **variables), rel=1e-4), run.screen
    assert run.summary["verified"], run.screen


@pytest.mark.parametrize("fault", mostly_full(MENDED_IN_PLACE, "depthwise", "wrong_relu"))
def test_an_op_that_is_wrong_from_the_start_is_mended_in_the_same_process(tmp_path, fault):
    model, op = MENDED_IN_PLACE[fault]
    run, losses = guarded(tmp_path, SCRIPT, model, faults={fault: "always"})
    assert_right(run, losses, model)
    assert (len(run.attempts), run.final_plan[0]) == (1, "gpu"), run.screen
    assert f"pin_to_cpu:{op}" in final_plan(run)[1] and op in run.screen


# The fault that begins in the third epoch, its kind, and the plan that the run ends on.
FOUND_LATER = {
    "wrong_relu=always": ("wrong_result", ("gpu", ["pin_to_cpu:aten.relu.default"])),
    "abort=once": ("native_crash", ("gpu", [])),
    "abort=always": ("native_crash", ("cpu", ["cpu"])),
    "hang=once": ("hang", ("gpu", [])),
    "command_buffer=once": ("command_buffer", ("gpu", [])),
    "oom=always": ("out_of_memory", ("cpu", ["cpu"])),
}


@pytest.mark.parametrize("fault", mostly_full(FOUND_LATER, "wrong_relu=always", "abort=once"))
def test_after_a_later_fault_a_run_with_dropout_goes_on_from_a_checkpoint(tmp_path, fault):
    kind, plan = FOUND_LATER[fault]
    settings = [OFTEN, *["monitor.hang_seconds=8"] * fault.startswith("hang")]
    run, losses = guarded(tmp_path, SCRIPT, "mlp", f"{fault}@2", settings=settings)
    assert_right(run, losses, "mlp")
    assert (set(run.faults), final_plan(run)) == ({kind}, plan), run.screen
    assert run.events("FitStarted")[-1]["first_step"] > 0, run.screen


@pytest.mark.full
def test_a_leak_gets_a_fresh_process(tmp_path):
    options = {"settings": ["monitor.memory_limit_mb=1200", "fallback.race=false"], "EPOCHS": "60"}
    run, losses = guarded(tmp_path, SCRIPT, "mlp", "leak=once@1", **options)
    assert_right(run, losses, "mlp", EPOCHS="60")
    assert (run.faults, run.final_plan[0]) == (["leak"], "gpu"), run.screen


@pytest.mark.full
def test_the_race_moves_a_model_that_is_faster_on_the_cpu(tmp_path):
    run, losses = guarded(tmp_path, SCRIPT, "mlp", faults={"slow": "always"}, EPOCHS="160")
    assert_right(run, losses, "mlp", EPOCHS="160")
    assert (run.faults, run.final_plan[0]) == (["slow"], "cpu"), run.screen


@pytest.mark.full
def test_rounding_raises_no_alarm(tmp_path):
    run, _ = guarded(tmp_path, SCRIPT, "cnn", faults={"noise": "always"})
    assert (run.summary["verified"], len(run.attempts), run.final_plan) == (True, 1, ("gpu", [])), run.screen
