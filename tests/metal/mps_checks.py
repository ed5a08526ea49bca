"""`make test-mps`: the scripts of tests/pytorch on the real MPS device. Nothing is injected but a kill."""

import json
import os
import signal
import subprocess
import sys

import pytest
from pytorch.runs import QUIET, SCRIPT, last_line

from harness import Run, command, environment, finish, macml_run, start, wait_for, workers_of


@pytest.fixture(scope="module", autouse=True)
def needs_mps():
    probe = "import torch; torch.ones(8, device='mps').sum().item()"
    if subprocess.run([sys.executable, "-c", probe]).returncode:
        pytest.fail("PyTorch cannot compute on MPS here, so there is no GPU to test.", pytrace=False)


def under_python(cwd, model):
    """MPS draws other random numbers than the CPU, so the run is held to plain Python on the same device."""
    env = environment(cwd) | {"PYTORCH_ENABLE_MPS_FALLBACK": "1"}
    return last_line(subprocess.check_output([sys.executable, SCRIPT, model], env=env, text=True))


@pytest.mark.parametrize("model", ["mlp", "cnn", "lstm", "attention", "loop"])
def test_a_model_ends_verified_on_the_gpu(tmp_path, model, record_property):
    run, printed = macml_run(tmp_path, SCRIPT, model, settings=QUIET)
    record_property("plan", str(run.final_plan))
    assert (run.exit_status, run.summary["verified"], run.final_plan[0]) == (0, True, "gpu"), run.screen
    if "wrongly" not in run.screen:  # Otherwise plain Python's numbers are the wrong ones.
        assert last_line(printed) == pytest.approx(under_python(tmp_path, model), rel=0.01)


def test_a_run_with_dropout_ends_on_the_same_losses_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("EPOCHS", "40")
    settings = [f"--set={item}" for item in (*QUIET, "fallback.race=false", "checkpoint.every_seconds=0.05")]
    supervisor = start(tmp_path, "--out", "run", *settings, SCRIPT, "mlp", program="macml-run")
    wait_for(
        lambda: Run(tmp_path, tmp_path / "run").events("CheckpointSaved") or supervisor.poll() is not None
    )
    os.kill(workers_of(supervisor)[0].pid, signal.SIGKILL)
    run = finish(supervisor, tmp_path)
    assert (run.exit_status, run.faults, run.final_plan[0]) == (0, ["native_crash"], "gpu"), run.screen
    losses = json.loads(next(line for line in run.screen.splitlines() if line.startswith("[")))
    assert losses == pytest.approx(under_python(tmp_path, "mlp"), rel=0.01)


def test_the_doctor_finishes_its_probes(tmp_path, record_property):
    done = subprocess.run([command("macml-doctor"), "--json"], cwd=tmp_path, capture_output=True, text=True)
    probes = json.loads(done.stdout)["probes"]
    record_property("findings", str([one for one in probes if one["result"] != "ok"]))
    assert sum(one["result"] != "not run" for one in probes) == 8
