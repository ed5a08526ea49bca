"""`make test-metal`: parity, the race and recovery on whatever GPU TensorFlow finds. Nothing is injected."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from speed.counting import counts
from speed.measuring import Bench

from device import kernel_table
from harness import Run, environment, finish, resume, start, train, wait_for, workers_of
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
    def check(run, allowed=()):
        """A run that needs a remedy ends well too, so the faults and the device are judged as well."""
        record_property(
            "faults", [attempt["fault"]["evidence"] for attempt in run.attempts if attempt["fault"]]
        )
        assert run.exit_status == 0, run.screen
        loss = run.summary["metrics"]["loss"]
        record_property("end", f"{run.final_plan}, loss {loss:.5f} against the CPU's {cpu_loss:.5f}")
        assert (set(run.faults) <= set(allowed), run.final_plan[0]) == (True, "gpu"), run.screen
        assert loss == pytest.approx(cpu_loss, rel=0.01)

    return check


def under_way(tmp_path, job):
    supervisor = start(tmp_path, "hydra.run.dir=run", *job, "checkpoint.every_seconds=0.1")
    wait_for(
        lambda: Run(tmp_path, tmp_path / "run").events("CheckpointSaved") or supervisor.poll() is not None
    )
    return supervisor


def test_our_table_of_kernels_is_the_plugins(tmp_path, record_property):
    def kernels(*flags):
        line = [sys.executable, "-m", "device.kernel_table", *flags]
        return set(subprocess.check_output(line, env=environment(tmp_path), text=True).splitlines())

    ours, loaded = kernel_table.recorded(), kernels()
    missing = {row for row in ours - loaded if not row.startswith(kernel_table.DEFINED_BY_METAL)}
    unlisted = loaded - kernels("--without-plugins") - ours
    record_property("kernels", f"missing: {sorted(missing)[:20]}; not in our table: {sorted(unlisted)[:20]}")
    assert (missing, unlisted) == (set(), set())


def test_the_doctor_finds_only_known_faults(tmp_path, record_property):
    record = json.loads(finish(start(tmp_path, "--json", program="macml-doctor"), tmp_path).screen)
    record_property("doctor", record)
    assert record["healthy"], record


@pytest.mark.parametrize(
    ("plan", "allowed"), [("null", []), ("[]", ["wrong_result"])], ids=["the first plan", "fusions on"]
)
def test_parity_with_the_cpu(tmp_path, job, ends_well, plan, allowed):
    ends_well(run := train(tmp_path, *job, f"fallback.start_with={plan}"), allowed)
    assert set(run.final_plan[1]) <= {"fusion_off", "gpu_tuning"}
    assert any(not check["not_checked"] for check in run.events("ParityChecked"))


@pytest.mark.parametrize(
    ("model", "shape", "batches"),
    [("mlp", (64,), 500), ("lstm", (24, 4), 100), ("resnet", (32, 32, 3), 20)],
    ids=["an MLP", "an LSTM", "ResNet-20"],
)
def test_a_step_under_macml_and_under_plain_keras(tmp_path, job, model, shape, batches, record_property):
    """It reports the times, and judges only that both trained."""
    bench = Bench(tmp_path, 1, 1, None)
    data = ["data=arrays", f"data.path={bench.arrays(32 * batches, shape)}", "data.validation=0"]
    ours, plain = (side["seconds"] for side in counts(bench, [*data, f"model={model}"], faults=None))
    record_property(
        "step", f"{1000 * ours:.3g} ms against {1000 * plain:.3g} ms, or {plain / ours:.2f}x as fast"
    )
    assert ours > 0 and plain > 0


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
    ends_well(run := finish(supervisor, tmp_path), ["native_crash"])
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
    levels = subprocess.getoutput("sysctl hw | grep perflevel")
    slow = re.search(r"(hw.perflevel\d).name: Efficiency", levels)
    slow_cores = int(subprocess.getoutput(f"sysctl -n {slow[1]}.physicalcpu")) if slow else 0
    assert machine.compute_threads() == int(subprocess.getoutput("sysctl -n hw.physicalcpu")) - slow_cores
    assert machine.stack()["chip"] == subprocess.getoutput("sysctl -n machdep.cpu.brand_string")
