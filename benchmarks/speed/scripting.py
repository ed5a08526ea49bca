"""An unchanged script under `macml-run`, against the same under `python`."""

import json
import os
import subprocess
import sys
import time

from workbench import harness

from macml.runner import machine
from speed.measuring import PLAIN, alternately, ratio

SCRIPT = str(PLAIN / "script.py")


def _seconds(cwd, *line):
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    cwd.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    subprocess.run(line, cwd=cwd, env=os.environ | same_maths, capture_output=True, check=True)
    return time.monotonic() - began


def going_on(bench):
    """A wide network, so that its 40 epochs last minutes. A restart's own cost is the same for any."""
    cwd = bench.folder()
    _seconds(cwd, harness.command("macml-run"), SCRIPT, "128", "die")
    before, after = (json.loads((cwd / name).read_text()) for name in ("__pycache__/died.json", "begun.json"))
    row = "a script, from a crash at epoch 40 of 50 to there again"
    yield ratio(row, [after[40] - before[40]], [before[40] - before[0]], "{:.1f} s", 0.1)


def start_to_exit(bench):
    cwd, macml_run = bench.folder(), harness.command("macml-run")
    (cwd / "empty.py").touch()
    _seconds(cwd, macml_run, "empty.py")  # Only a project's first run makes the MLflow store.
    figures = alternately(
        bench.rounds,
        lambda: _seconds(cwd, macml_run, SCRIPT, "64"),
        lambda: _seconds(cwd, sys.executable, SCRIPT, "64"),
    )
    yield ratio("a script, start to exit", *figures, "{:.0f} s", 1.05)
