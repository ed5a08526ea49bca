"""`make test-metal`: parity, the race and recovery on whatever GPU TensorFlow finds. Nothing is injected."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import Run, finish, resume, start, train, wait_for, workers_of
from macml.callbacks.measuring.footprint import footprint_mb
from macml.runner import machine

QUIET = ["mlflow.enabled=false", "fallback.remember=false"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """It starts from a saved model, since a GPU draws other first weights than the CPU."""
    if not machine.plugins():
        pytest.fail("No device plugin is installed, so there is no GPU to test.", pytrace=False)
    first = train(tmp_path_factory.mktemp("first"), *QUIET, "device=cpu", "train.epochs=1")
    saved = ["model=saved", f"model.path={first.folder / 'model.keras'}"]
    return [*QUIET, *saved, "optimizer.learning_rate=1e-4", "train.epochs=30", "fallback.race=false"]


@pytest.fixture(scope="module")
def cpu_loss(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu"), *job, "device=cpu").summary["metrics"]["loss"]


@pytest.fixture
def ends_well(cpu_loss, record_property):
    def check(run):
        record_property(
            "faults", [attempt["fault"]["evidence"] for attempt in run.attempts if attempt["fault"]]
        )
        assert run.exit_status == 0, run.screen
        loss = run.summary["metrics"]["loss"]
        record_property("end", f"{run.final_plan}, loss {loss:.5f} against the CPU's {cpu_loss:.5f}")
        assert any(attempt["device"] == "gpu" for attempt in run.attempts), run.screen
        assert loss == pytest.approx(cpu_loss, rel=0.01)

    return check


def under_way(tmp_path, job):
    supervisor = start(tmp_path, "hydra.run.dir=run", *job, "checkpoint.every_seconds=0.1")
    wait_for(
        lambda: Run(tmp_path, tmp_path / "run").events("CheckpointSaved") or supervisor.poll() is not None
    )
    return supervisor


@pytest.mark.parametrize("plan", ["null", "[]"], ids=["the first plan", "fusions on"])
def test_parity_with_the_cpu(tmp_path, job, ends_well, plan):
    ends_well(run := train(tmp_path, *job, f"fallback.start_with={plan}"))
    assert run.faults or any(not check["not_checked"] for check in run.events("ParityChecked"))


def test_the_race_has_a_winner(tmp_path, job, record_property):
    supervisor = start(tmp_path, "hydra.run.dir=run", *job, "fallback.race=true", "train.epochs=100000")

    def verdicts():
        return [
            line for line in (tmp_path / "screen.txt").read_text().splitlines() if "faster for this" in line
        ]

    try:
        wait_for(lambda: verdicts() or supervisor.poll() is not None)
    finally:
        supervisor.send_signal(signal.SIGINT)
    run = finish(supervisor, tmp_path)
    record_property("verdicts", verdicts())
    assert (bool(verdicts()), run.exit_status) == (True, 130), run.screen


def test_recovery_from_a_crash(tmp_path, job, ends_well):
    supervisor = under_way(tmp_path, job)
    workers_of(supervisor)[0].send_signal(signal.SIGABRT)
    ends_well(run := finish(supervisor, tmp_path))
    assert ("native_crash" in run.faults, run.attempts[-1]["first_step"] > 0) == (True, True)


def test_a_killed_supervisor_leaves_no_worker_and_resumes(tmp_path, job, ends_well):
    supervisor = under_way(tmp_path, job)
    (worker, *_) = workers_of(supervisor)
    worker.suspend()  # Now it cannot notice by itself.
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: footprint_mb(worker.pid) is None or not psutil.pid_exists(worker.pid))
    ends_well(resume(tmp_path))


def test_memory_is_measured(record_property):
    before = footprint_mb(os.getpid())
    held = os.urandom(200 << 20)
    record_property("rise", f"{(rise := footprint_mb(os.getpid()) - before):.0f} MB for {len(held) >> 20}")
    assert rise == pytest.approx(200, rel=0.2)


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS")
def test_the_mac_is_kept_awake_and_known(record_property):
    with machine.kept_awake():
        wait_for(lambda: "(caffeinate)" in subprocess.getoutput("pmset -g assertions"))
    record_property("threads", f"{machine.compute_threads()} threads")
    assert str(machine.compute_threads()) == subprocess.getoutput("sysctl -n hw.perflevel0.physicalcpu")
    assert machine.stack()["chip"] == subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
