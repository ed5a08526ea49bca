"""An unchanged script under `macml-run`, against the same under `python`."""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time

from workbench import harness

from macml.runner import machine
from speed.measuring import PLAIN, Result, alternately, ratio

SCRIPT = str(PLAIN / "script.py")


def _seconds(cwd, *line, faults=None):
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    cwd.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    subprocess.run(
        line, cwd=cwd, env=harness.environment(cwd, faults) | same_maths, capture_output=True, check=True
    )
    return time.monotonic() - began


def going_on(bench):
    """A wide network, so that its 40 epochs last minutes. A restart's own cost is the same for any."""
    cwd = bench.folder()
    _seconds(cwd, harness.command("macml-run"), SCRIPT, "128", "die")
    before, after = (json.loads((cwd / name).read_text()) for name in ("__pycache__/died.json", "begun.json"))
    row = "a script, from a crash at epoch 40 of 50 to there again"
    yield ratio(row, [after[40] - before[40]], [before[40] - before[0]], "{:.1f} s", 0.1)


def _against_python(bench, *script, faults=None):
    """Return the seconds that a script takes in each round under `macml-run`, and under `python`."""
    cwd, macml_run = bench.folder(), harness.command("macml-run")
    (cwd / "empty.py").touch()
    _seconds(cwd, macml_run, "empty.py")  # Only a project's first run makes the MLflow store.
    return alternately(
        bench.rounds,
        lambda: _seconds(cwd, macml_run, *script, faults=faults),
        lambda: _seconds(cwd, sys.executable, *script, faults=faults),
    )


def start_to_exit(bench):
    yield ratio("a script, start to exit", *_against_python(bench, SCRIPT, "64"), "{:.0f} s", 1.03)


def short_on_the_gpu(bench):
    figures = _against_python(bench, PLAIN / "short_script.py", "6", faults={"metal": True})
    yield ratio("a short script on the GPU, start to exit", *figures, "{:.1f} s", 1.1)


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


def unchanged_images(bench, images=100_000):
    """What a rerun spends, beyond `python`, from the script's first read to the end of its replayed fit call."""
    cwd = bench.folder()
    (cwd / "images").mkdir()
    for number in range(images):
        (cwd / "images" / f"{number}.raw").write_bytes(os.urandom(3072))

    def seconds(*line):
        return float(subprocess.run(line, cwd=cwd, capture_output=True, text=True).stdout)

    for reader in ("Python", "tf.data"):
        script = [PLAIN / "many_images.py", reader]
        macml_run = [harness.command("macml-run"), f"--out={reader}", "--set=mlflow.enabled=false", *script]
        seconds(*macml_run)  # It ends by its own error each time, so each later command is a rerun.
        ours, plain = alternately(
            bench.rounds,
            functools.partial(seconds, *macml_run),
            functools.partial(seconds, sys.executable, *script),
        )
        assert len(harness.Run(cwd, cwd / reader).events("FitStarted")) == 1, "a rerun has trained again"
        yield Result(
            f"showing that {images:,} images read by {reader} are unchanged",
            [one - other for one, other in zip(ours, plain, strict=True)],
            5.0,
            shown="{:+.1f} s",
            ours=f"{statistics.median(ours):.1f} s",
            baseline=f"{statistics.median(plain):.1f} s",
        )
