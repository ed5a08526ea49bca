"""Faults that could leave wrong weights behind: each run must end where a healthy CPU run does."""

import filelock
import pytest

from harness import Run, train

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
        pytest.param({"wrong_relu": True}, "pin_to_cpu", id="negatives get through"),
        pytest.param({"wrong_gradient": True}, "pin_to_cpu", id="a gradient is 5% off", marks=full),
    ],
)
def test_wrong_numbers_are_caught_named_and_remembered(tmp_path, healthy_loss, faults, remedy):
    run = train(tmp_path, *QUIET, faults=faults)
    assert (run.exit_status, set(run.faults)) == (0, {"wrong_result"}), run.screen
    assert run.final_plan == ("gpu", [remedy])
    assert "dense" in run.attempts[0]["fault"]["evidence"]
    assert run.summary["metrics"]["loss"] == healthy_loss
    assert ("TURN_OFF_REMAPPER" in run.screen) == (remedy == "fusion_off")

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
