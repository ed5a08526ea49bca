"""A whole morning, through the commands: from a sweep that was killed to a model that predicts elsewhere."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from harness import PATIENCE_SECONDS, Run, command, contents, environment, start, wait_for
from macml.runner import machine

pytestmark = pytest.mark.tensorflow

SCRIPT = """
import argparse, os, time, keras, numpy as np
parser = argparse.ArgumentParser(); parser.add_argument("--lr", type=float, default=0.5)
EPOCHS = 3
keras.utils.set_random_seed(0)
x = np.random.normal(size=(96, 4)).astype("float32"); y = np.abs(x).sum(axis=1)
class Squared(keras.layers.Layer):
    def call(self, inputs): return inputs * inputs
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), Squared(),
    keras.layers.Dropout(0.1), keras.layers.Dense(1)])
rate = parser.parse_args().lr
model.compile(keras.optimizers.Adam(rate), "mse")
while rate < 0.001 and os.path.exists(os.environ["MACML_HOME"] + "/gate"): print("waiting"); time.sleep(0.05)
history = model.fit(x, y, epochs=EPOCHS, validation_split=0.25, verbose=0).history
np.save("answers.npy", model.predict(x, verbose=0)); np.save("x.npy", x)
print(dict(zip(range(EPOCHS), history["val_loss"], strict=True)))
"""
SAME_MATHS = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}


def do(cwd, program, *arguments):
    line = [command(program), *map(str, arguments)]
    options = {"env": environment(cwd) | SAME_MATHS, "timeout": PATIENCE_SECONDS}
    done = subprocess.run(line, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def status(cwd):
    (listed,) = json.loads(do(cwd, "macml", "list", "--json"))
    return listed["status"]


def test_the_morning_after_a_killed_sweep(tmp_path):
    project, plain, elsewhere = (tmp_path / name for name in ("project", "python", "elsewhere"))
    for folder, script in (
        (project, SCRIPT),
        (plain, SCRIPT.replace("EPOCHS = 3", "EPOCHS = 5")),
        (elsewhere, ""),
    ):
        folder.mkdir()
        (folder / "s.py").write_text(script)
    gate = tmp_path / os.environ["MACML_HOME"] / "gate"
    gate.touch()
    night = start(project, "--out=night", "--sweep=lr=0.03,0.0001", "s.py", program="macml-run")
    wait_for(lambda: "waiting" in (project / "screen.txt").read_text() or night.poll() is not None)
    assert status(project) == "running" and "0.03" in do(project, "macml", "show", "night")
    night.kill()
    night.wait()
    gate.unlink()
    assert status(project) == "killed"

    do(
        project,
        "macml-train",
        "resume=night",
        'notify.command=echo "$MACML_STATUS $MACML_FOLDER" >> told.txt',
    )
    assert (status(project), (project / "told.txt").read_text()) == (
        "finished",
        f"finished {project / 'night'}\n",
    )
    compared = do(project, "macml", "compare", "night/0", "night/1")
    assert ["lr", "0.03", "0.0001"] in [line.split() for line in compared.splitlines()]
    assert "val_loss" in compared and "Source: the same." in compared

    printed = do(project, "macml-train", "resume=night/0", "train.epochs=5")
    winner = Run(project, project / "night/0")
    assert do(plain, sys.executable, "s.py", "--lr=0.03") in printed
    assert (winner.folder / "files/answers.npy").read_bytes() == (plain / "answers.npy").read_bytes()
    assert (winner.attempts[-1]["first_step"], winner.summary["steps"], winner.summary["verified"]) == (
        9,
        15,
        True,
    )

    do(project, "macml", "export", "night", elsewhere / "model")
    assert sorted(contents(elsewhere / "model")) == sorted(
        ["README.md", "definitions.pickle", "export.json", "inputs.json", "model.keras"]
    )
    before = contents(project)
    assert "can no longer be continued or predict" in do(project, "macml", "clean")
    assert contents(project) == before
    do(project, "macml", "clean", "--yes")
    kept = sorted(str(path.relative_to(project)) for path in project.glob("night/*/model.keras"))
    assert (kept, list(project.glob("night/1/checkpoints/*"))) == (["night/0/model.keras"], [])
    logged = {path.read_bytes() for path in project.glob("mlruns/**/model.keras")}
    assert (winner.folder / "model.keras").read_bytes() in logged and len(
        logged
    ) == 2  # After 3 and after 5 epochs.

    project.rename(tmp_path / "gone")
    do(elsewhere, "macml-predict", "run=model", f"input={plain / 'x.npy'}", "output=answers.npy")
    assert np.load(elsewhere / "answers.npy") == pytest.approx(
        np.load(plain / "answers.npy"), rel=1e-5, abs=1e-6
    )
