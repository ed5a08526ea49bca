"""The GPU's path, on the device with Metal's kernels. Plain Keras on the CPU has the right numbers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import custom, finish, macml_run, start, train, wait_for

pytestmark = pytest.mark.tensorflow
full = pytest.mark.full

SCRIPT = Path(__file__).with_name("tuned_script.py")
QUIET = ["mlflow.enabled=false", "fallback.race=false", "train.epochs=2"]
TUNED, UNTUNED = ("gpu", ["fusion_off", "gpu_tuning"]), ("gpu", ["fusion_off", "gpu_tuning_off"])


def test_a_script_gets_the_tuned_kernels_and_plain_kerass_numbers(tmp_path):
    run, printed = macml_run(tmp_path, SCRIPT, faults={"metal": True})
    assert (run.faults, run.final_plan) == ([], TUNED), run.screen
    assert {"ResourceApplyAdam", "FusedBatchNormV3", "BatchMatMulV2"} <= set(run.kernel_calls)
    ours, plain = json.loads(printed), json.loads(subprocess.check_output([sys.executable, SCRIPT]))
    for name, values in plain.items():
        np.testing.assert_allclose(ours[name], values, rtol=2e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ("wrong_batch_norm", ["wrong_result"]),
        pytest.param("wrong_fused_update", ["wrong_result"], marks=full),
        pytest.param("fused_crash", ["native_crash"] * 2, marks=full),
    ],
)
def test_a_fault_in_a_fused_kernel_takes_the_tuning_back_and_keeps_the_gpu(tmp_path, fault, kinds):
    model = ["model=custom", "model._target_=worker.backends.movable.cnn"]
    run = train(tmp_path, *model, *QUIET, faults={"metal": True, fault: True})
    assert (run.faults, run.final_plan, run.summary["verified"]) == (kinds, UNTUNED, True), run.screen


@full
def test_an_explicit_start_with_gets_no_fused_kernel(tmp_path):
    run = train(
        tmp_path, *QUIET, "fallback.start_with=[fusion_off]", faults={"metal": True, "fused_crash": True}
    )
    assert (run.faults, run.final_plan) == ([], ("gpu", ["fusion_off"])), run.screen


def test_bursts_seldom_wait_and_resume_exactly_from_a_crash_whose_step_is_known(tmp_path):
    job = [*QUIET, "model.dropout=0.2", "schedule=cosine", "fallback.parity=false"]
    counting = "+callbacks.counting._target_=device.counting.Counting"
    whole = train(tmp_path / "whole", *job, counting, faults={"metal": True})
    counts = json.loads(next(line for line in whole.screen.splitlines() if line.startswith("{")))
    assert counts["steps"] == 1 and counts["waits"] < 1, counts
    faults = {"metal": True, "abort": {"step": 67, "times": 1}}
    broken = train(tmp_path / "broken", *job, "checkpoint.every_seconds=0.02", faults=faults)
    assert broken.attempts[0]["fault"]["step"] == 66 >= broken.attempts[1]["first_step"] > 0, broken.screen
    assert broken.weights_digest == whole.weights_digest


@full
def test_a_loss_that_is_no_number_is_met_at_its_step_in_mid_burst(tmp_path):
    job = [*QUIET, *custom("nan_at"), "+model.step=27", "fallback.parity=false"]
    run = train(tmp_path, *job, faults={"metal": True})
    assert [attempt["fault"]["evidence"] for attempt in run.attempts] == ["the loss is NaN at step 27"] * 2


@full
def test_a_gpu_whose_launches_are_dear_loses_the_race(tmp_path):
    job = ["hydra.run.dir=run", "train.epochs=100000", "mlflow.enabled=false"]
    process = start(tmp_path, *job, faults={"metal": True, "launch_cost": {"amount": 0.5}})
    wait_for(lambda: "to go." in (tmp_path / "screen.txt").read_text() or process.poll() is not None)
    process.terminate()
    run = finish(process, tmp_path)
    assert (set(run.faults), run.final_plan) == ({"slow"}, ("cpu", ["cpu"])), run.screen
