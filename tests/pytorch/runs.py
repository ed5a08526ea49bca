"""Runs a script under macml-run on the MPS test device, and under plain Python on the CPU."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import macml_run

HERE = Path(__file__).parent
SCRIPT = HERE / "script.py"
QUIET = ("mlflow.enabled=false", "fallback.remember=false")


# Runs share the cores, and OpenMP's idle threads would spin on them.
os.environ["OMP_NUM_THREADS"] = "1"


def final_plan(run):
    """Return the device and the remedies, with their arguments, that a run has ended on."""
    applied = run.events("PlanApplied")[-1]
    return applied["device"], applied["remedies"]


def last_line(printed):
    return json.loads(printed.splitlines()[-1])


@functools.cache
def on_the_cpu(*line, **variables):
    """Return what a script prints last under plain Python, with no GPU."""
    env = os.environ | {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"} | variables
    with tempfile.TemporaryDirectory() as cwd:
        done = subprocess.run([sys.executable, *line], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return last_line(done.stdout)


def guarded(cwd, *line, faults=None, settings=(), **variables):
    """Return the run of a script on the test device, which must finish, and what the script printed last."""
    options = {"faults": {"mps": faults or {}}, "settings": [*QUIET, *settings], "KERAS_BACKEND": "torch"}
    run, printed = macml_run(cwd, *line, **options, **variables)
    assert run.exit_status == 0, run.screen
    return run, last_line(printed)
