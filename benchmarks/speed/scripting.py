"""An unchanged script under `macml-run`, against the same under `python`."""

import json
import os
import shutil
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


WRITES_AND_DIES = """
import os
for number in range(100):
    open(f"images/mine-{number}.txt", "x").close()
if not os.path.exists("run/logs/attempt-2.log"):
    os.abort()
"""


def beside_many_images(bench, images=100_000):
    """The script writes among the images, and is restarted once. It needs no TensorFlow, which would hide the cost."""

    def project(count):
        cwd = bench.folder()
        (cwd / "images").mkdir(parents=True)
        (cwd / "s.py").write_text(WRITES_AND_DIES)
        for number in range(count):
            (cwd / "images" / f"{number}.jpg").touch()
        return cwd

    def restarted(cwd):
        seconds = _seconds(
            cwd, harness.command("macml-run"), "--out=run", "--set=mlflow.enabled=false", "s.py"
        )
        shutil.rmtree(cwd / "run")
        for number in range(100):
            (cwd / "images" / f"mine-{number}.txt").unlink()
        return seconds

    full, empty = project(images), project(0)
    figures = alternately(bench.rounds, lambda: restarted(full), lambda: restarted(empty))
    yield ratio(
        f"a restart that sets 100 files aside, beside {images:,} images and beside none",
        *figures,
        "{:.2f} s",
        1.1,
    )
