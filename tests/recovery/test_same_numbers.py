"""Faults that could leave wrong weights behind: each run must end where a healthy CPU run does."""

import re

import filelock
import pytest

from harness import Run, custom, resume, train

pytestmark = pytest.mark.tensorflow

JOB = ["train.epochs=10", "fallback.race=false", "train.jit_compile=false"]
QUIET = [*JOB, "mlflow.enabled=false"]
full = pytest.mark.full


@pytest.fixture
def healthy_loss(tmp_path_factory):
    cwd = tmp_path_factory.getbasetemp() / "healthy"
    with filelock.FileLock(f"{cwd}.lock"):
        run = Run(cwd, cwd / "run") if cwd.exists() else train(cwd, *QUIET, "device=cpu")
    return pytest.approx(run.summary["metrics"]["loss"], rel=0.01)


@pytest.mark.parametrize(
    ("faults", "remedy"),
    [
        pytest.param({"bad_fusion": True}, "fusion_off", id="a fusion drops its activation"),
        pytest.param({"wrong_relu": True}, "pin_to_cpu", id="negatives get through", marks=full),
        pytest.param({"wrong_gradient": True}, "pin_to_cpu", id="a gradient is 5% off", marks=full),
    ],
)
def test_wrong_numbers_are_caught_named_and_remembered(tmp_path, healthy_loss, faults, remedy):
    run = train(tmp_path, *QUIET, faults=faults)
    assert (run.exit_status, set(run.faults)) == (0, {"wrong_result"}), run.screen
    assert run.final_plan == ("gpu", [remedy])
    assert "dense" in run.attempts[0]["fault"]["evidence"]
    assert run.summary["metrics"]["loss"] == healthy_loss
    assert ("TURN_OFF_REMAPPER" in (run.folder / "report.html").read_text()) == (remedy == "fusion_off")

    if "wrong_relu" in faults:
        again = train(tmp_path, *QUIET, faults=faults, folder="again")
        assert (len(run.attempts), len(again.attempts), again.final_plan) == (3, 1, run.final_plan)


def test_a_kernel_that_turns_wrong_late_is_rolled_back(tmp_path, healthy_loss):
    run = train(tmp_path, *QUIET, faults={"wrong_relu": {"step": 300}})
    assert (run.exit_status, set(run.faults), run.final_plan[0]) == (0, {"wrong_result"}, "gpu"), run.screen
    assert "dense" in run.attempts[0]["fault"]["evidence"]
    assert run.attempts[1]["first_step"] <= 300 <= run.attempts[0]["last_step"] + 2
    assert run.summary["metrics"]["loss"] == healthy_loss


def test_a_failed_command_buffer_is_rolled_back(tmp_path, healthy_loss):
    run = train(
        tmp_path, *QUIET, "checkpoint.every_seconds=0.05", faults={"command_buffer": {"step": 99, "times": 1}}
    )
    assert (run.faults, run.final_plan) == (["command_buffer"], ("gpu", ["retry"])), run.screen
    assert 0 < run.attempts[1]["first_step"] <= 99
    assert run.summary["metrics"]["loss"] == healthy_loss


def test_aborts_leave_one_finished_mlflow_run_with_an_unbroken_curve(tmp_path, healthy_loss):
    run = train(tmp_path, *JOB, "checkpoint.every_seconds=0.05", faults={"abort": {"step": 120}})
    assert (run.exit_status, run.faults, run.final_plan) == (0, ["native_crash"] * 2, ("cpu", ["cpu"])), (
        run.screen
    )
    for change, after in zip(run.events("PlanChanged"), run.attempts[1:], strict=True):
        saved = [event["step"] for event in run.events("CheckpointSaved") if event["time"] < change["time"]]
        assert after["first_step"] == saved[-1] > 0
    assert run.summary["metrics"]["loss"] == healthy_loss

    (logged,) = run.mlflow_runs()
    assert (logged.info.status, logged.data.tags["device"]) == ("FINISHED", "cpu")
    assert logged.data.params["train.epochs"] == "10"
    assert "system/worker_memory_megabytes" in logged.data.metrics
    assert [step for step, _ in run.curve("loss")] == sorted({*range(10, 451, 10), *range(45, 451, 45)})
    assert {value for _, value in run.curve("on_gpu")} == {0, 1}


METAL, SHORT = {"metal": True}, ["train.epochs=3", "mlflow.enabled=false", "fallback.race=false"]
CPUS_VAL_LOSS = pytest.approx(0.236, abs=5e-4)


def test_wrong_steps_before_a_crash_are_not_taken_over_by_the_next_process(tmp_path):
    faults = METAL | {"wrong_relu": {"step": 60, "times": 1}, "abort": {"step": 75, "times": 1}}
    run = train(tmp_path, *SHORT, faults=faults)
    assert (run.summary["metrics"]["val_loss"], run.summary["verified"]) == (CPUS_VAL_LOSS, True), run.screen
    assert run.faults and run.attempts[1]["first_step"] <= 60


@full
def test_nor_by_the_cpu_after_crashes(tmp_path):
    run = train(tmp_path, *SHORT, faults=METAL | {"wrong_relu": {"step": 10}, "abort": {"step": 20}})
    assert (run.final_plan[0], run.summary["metrics"]["val_loss"]) == ("cpu", CPUS_VAL_LOSS), run.screen


@full
def test_nor_by_a_resume_after_giving_up(tmp_path):
    faults = METAL | {"wrong_relu": {"step": 60}}
    assert train(tmp_path, *SHORT, "device=gpu", "fallback.max_restarts=0", faults=faults).exit_status == 1
    assert resume(tmp_path, "device=cpu").summary["metrics"]["val_loss"] == CPUS_VAL_LOSS


@full
def test_a_kernel_that_turns_wrong_after_the_last_step_does_not_spoil_the_test_score(tmp_path):
    job = [*SHORT, "data.test=0.3"]
    healthy = train(tmp_path / "healthy", *job, faults=METAL)
    # Within the last of the passes, whichever that is.
    late = healthy.kernel_calls["Relu"] - 40
    run = train(tmp_path, *job, faults=METAL | {"wrong_relu": {"relu": late}})
    assert "wrong_result" in run.faults and run.attempts[0]["last_step"] == healthy.summary["steps"]
    assert run.summary["metrics"] == pytest.approx(healthy.summary["metrics"], rel=1e-3)


def test_an_op_that_is_wrong_in_layers_of_many_classes_costs_one_restart(tmp_path):
    job = [*SHORT, *custom("relu_in_many_classes")]
    run = train(tmp_path, *job, faults=METAL | {"wrong_relu": {"step": 20}})
    assert (run.faults, run.final_plan[0], run.summary["verified"]) == (["wrong_result"], "gpu", True), (
        run.screen
    )
    assert "Moving Relu to the CPU" in run.screen
    assert "the op Relu" in (run.folder / "report.html").read_text()
    on_cpu = train(tmp_path / "cpu", *job, "device=cpu")
    assert run.summary["metrics"]["val_loss"] == pytest.approx(
        on_cpu.summary["metrics"]["val_loss"], rel=0.01
    )


@full
def test_every_wrong_op_is_found_before_the_restart(tmp_path):
    run = train(tmp_path, *SHORT, faults=METAL | {"wrong_relu": True, "wrong_gradient": {"amount": 0.5}})
    assert (run.faults, run.final_plan[0]) == (["wrong_result"], "gpu"), run.screen
    assert "Moving Relu and ReluGrad to the CPU" in run.screen


@full
def test_a_freeze_in_a_check_is_noticed_as_soon_as_one_in_a_step(tmp_path):
    """With a check after each step, and two Relu calls in either, some of these freezes fall in a check."""
    job = [*SHORT, "train.epochs=1", "checkpoint.every_seconds=0", "monitor.hang_seconds=5"]
    for call in (60, 62, 64):
        run = train(tmp_path / str(call), *job, faults=METAL | {"hang": {"relu": call, "times": 1}})
        assert (run.faults, run.summary["verified"]) == (["hang"], True), run.screen
        # A first step would be given 60 s, and the evidence would then count in minutes or more than 50 s.
        assert re.search(
            r"device has been silent for [1-4]?\d(\.\d)? s", run.attempts[0]["fault"]["evidence"]
        )
        if "comparing/graph_copy.py" in (run.folder / "logs" / "attempt-1.log").read_text():
            return
    pytest.fail("no freeze fell in a check")


def test_a_check_that_falls_due_in_validation_puts_off_no_checkpoint(tmp_path):
    """After a crash the checks come often, and here nearly all the time goes to validation."""
    job = ["data.validation=0.95", "train.epochs=6", "train.jit_compile=false", "fallback.race=false"]
    faults = {"metal": True, "delay": {"amount": 5}, "abort": {"step": 1, "times": 1}}
    run = train(tmp_path, *job, "mlflow.enabled=false", faults=faults)
    assert (run.faults, run.final_plan[0]) == (["native_crash"], "gpu"), run.screen
    checked = {event["step"] for event in run.events("ParityChecked") if event["covers"]}
    saved = {event["step"] for event in run.events("CheckpointSaved")}
    assert len(checked) > 1 and checked <= saved
