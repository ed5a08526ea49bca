"""Runs the real commands in a scratch folder, on the CPU or against the test device."""

import contextlib
import csv
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import device
from device import mps

TESTS = Path(__file__).parent
PATIENCE_SECONDS = 600


def command(name):
    return str(Path(sys.executable).parent / name)


def shown(page, under=""):
    """The commands in a page's `sh` blocks, or in those of the section whose heading starts so."""
    text = (TESTS.parent / page).read_text()
    text = text.partition(f"\n## {under}")[2].partition("\n## ")[0] if under else text
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    assert lines, f"{page} shows no command there"
    return lines


def environment(cwd, faults=None):
    """`faults` None means no GPU at all, {} a healthy one, and {"metal": True} one shaped like Metal.

    {"mps": {...}} gives PyTorch's device with those faults, in place of TensorFlow's.
    """
    if faults is not None and "mps" in faults:
        env = os.environ | mps.environment(cwd / "device-state", **faults["mps"])
    else:
        env = os.environ | ({} if faults is None else device.environment(cwd / "device-state", **faults))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(TESTS)]))
    return env


@dataclass
class Run:
    cwd: Path
    folder: Path
    exit_status: int = 0
    screen: str = ""

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def attempts(self):
        return self.summary["attempts"]

    @property
    def faults(self):
        return [attempt["fault"]["kind"] for attempt in self.attempts if attempt["fault"]]

    @property
    def final_plan(self):
        return self.attempts[-1]["device"], self.attempts[-1]["remedies"]

    def events(self, name):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [
            json.loads(line)
            for line in lines
            if line.startswith(f'{{"event":"{name}"') and line.endswith("}")
        ]

    @property
    def weights_digest(self):
        """Of the last checkpoint: the weights, the moments and the state of the random layers."""
        with np.load(max((self.folder / "checkpoints").glob("*.npz"))) as arrays:
            names = sorted(name for name in arrays if name.startswith(("model/", "optimizer/")))
            return hashlib.sha256(b"".join(arrays[name].tobytes() for name in names)).hexdigest()

    @property
    def kernel_calls(self):
        return device.kernel_calls(self.cwd / "device-state")

    @property
    def mlflow(self):
        import mlflow

        return mlflow.MlflowClient(f"sqlite:///{self.cwd / 'mlflow.db'}")

    def mlflow_runs(self):
        client = self.mlflow
        return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])

    def curve(self, name):
        points = self.mlflow.get_metric_history(self.summary["mlflow_run_id"], name)
        return sorted((point.step, point.value) for point in points)


def start(cwd, *arguments, faults=None, program="macml-train", **options):
    cwd.mkdir(parents=True, exist_ok=True)
    with (cwd / "screen.txt").open("w") as screen:
        return subprocess.Popen(
            [command(program), *map(str, arguments)],
            cwd=cwd,
            env=environment(cwd, faults),
            stdout=screen,
            stderr=subprocess.STDOUT,
            **options,
        )


def finish(process, cwd, folder="run"):
    try:
        status = process.wait(PATIENCE_SECONDS)
    finally:
        process.kill()
    return Run(cwd, cwd / folder, status, (cwd / "screen.txt").read_text())


def train(cwd, *overrides, faults=None, folder="run"):
    return finish(start(cwd, f"hydra.run.dir={folder}", *overrides, faults=faults), cwd, folder)


def resume(cwd, *overrides, faults=None, folder="run"):
    return finish(start(cwd, f"resume={folder}", *overrides, faults=faults), cwd, folder)


def macml_run(cwd, *line, settings=("mlflow.enabled=false",), faults=None, **variables):
    """The run, with our own lines as its screen, and what the script printed."""
    cwd.mkdir(exist_ok=True)
    line = [command("macml-run"), "--out", "run", *(f"--set={item}" for item in settings), *map(str, line)]
    options = {"cwd": cwd, "env": environment(cwd, faults) | variables, "timeout": PATIENCE_SECONDS}
    done = subprocess.run(line, input="one\ntwo\n", capture_output=True, text=True, **options)
    return Run(cwd, cwd / "run", done.returncode, done.stderr), done.stdout


def pytest_on_device(module, cwd, **faults):
    """Run a module's tests in a new pytest process that has the test device, and fail if any of them does.

    TensorFlow takes its devices when it is imported, so such tests cannot share this process. The module's
    name does not start with `test_`, which keeps the outer pytest from collecting it.
    """
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={cwd / 'tmp'}",
        module,
    ]
    done = subprocess.run(
        line, cwd=TESTS.parent, env=environment(cwd, faults), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    if "mps" in faults:
        assert mps.counts(cwd / "device-state")["launches"] > 0
    else:
        assert "mlx" in faults or device.kernel_calls(cwd / "device-state")["steps"] > 0


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def workers_of(supervisor):
    """The one at work, and then any standby."""
    workers = []
    for child in psutil.Process(supervisor.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            workers += [child] * ("worker.main" in " ".join(child.cmdline()))
    return sorted(workers, key=psutil.Process.create_time)


def custom(function):
    return ["model=custom", f"model._target_=hostile_models.{function}"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(cwd, program, *arguments, port=None):
    """A server on loopback, with all its children ended afterwards."""
    cwd.mkdir(parents=True, exist_ok=True)
    env = environment(cwd) | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (log_path := cwd / f"{Path(program).name}.log").open("w") as log:
        line = [command(program), *map(str, arguments)]
        server = subprocess.Popen(line, cwd=cwd, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(lambda: port is None or _listens(port) or server.poll() is not None)
        assert server.poll() is None, log_path.read_text()
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def results(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def job_from_overrides(overrides, config_dir=None):
    """The job of one run, and the folder that has been claimed for it."""
    from macml.runner.jobs.composition import open_hydra
    from macml.runner.jobs.config_job import claimed_job, single_run_config

    with open_hydra(config_dir) as hydra:
        return claimed_job(hydra, single_run_config(hydra, overrides))


def mostly_full(names, *in_every_run):
    """Parameters by name, of which only a few run without the `full` tests."""
    return [pytest.param(name, marks=() if name in in_every_run else pytest.mark.full) for name in names]


def contents(folder, ours=("run", "sweep", "device-state", "screen.txt")):
    """All that lies in a project's folder but our own: a file's bytes, a link's target, and None for a folder."""
    return {
        str(path.relative_to(folder)): path.readlink()
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in folder.rglob("*")
        if path.relative_to(folder).parts[0] not in ours and "__pycache__" not in path.parts
    }
