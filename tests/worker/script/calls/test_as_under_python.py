"""Each shape of script under `python`, under `macml-run`, and under `macml-run` with a crash. All three agree.

Starting TensorFlow is slow, so a few shapes share a process. Each crash then replays the shapes before it too.
"""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE_SECONDS, Run, command, environment
from macml.runner import machine

pytestmark = pytest.mark.tensorflow

SCRIPT = Path(__file__).with_name("shapes.py")
QUICK = ["arrays", "checkpoints_in_a_new_folder", "own_loop_with_checkpoints"]
OF_OTHER_LIBRARIES = ["tuner", "scikeras"]
# After a restart these skip their finished work, or do it again in a way that the later shapes would notice.
GO_LAST = ["seeds_that_are_skipped_when_done", "rates_that_are_skipped_when_done"]
EVERY_SHAPE = re.findall(r"@shape\ndef (\w+)", SCRIPT.read_text())
REST = [name for name in EVERY_SHAPE if name not in (*QUICK, *OF_OTHER_LIBRARIES, *GO_LAST)]
GROUPS = [
    pytest.param(QUICK, id="quick", marks=pytest.mark.legacy),
    *(
        pytest.param(names, id=names[0], marks=pytest.mark.full)
        for names in (
            *(REST[at : at + 5] for at in range(0, len(REST), 5)),
            *([one] for one in GO_LAST),
            OF_OTHER_LIBRARIES,
        )
    ),
]


def seen(cwd, launcher, names, crashes=""):
    cwd.mkdir()
    same_maths = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}
    env = environment(cwd) | same_maths | {"CRASH": crashes}
    line = [*launcher, str(SCRIPT), *names]
    done = subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr[-4000:]
    return {name: (cwd / f"{name}.seen").read_text() for name in names}, done


def test_there_are_thirty_shapes():
    assert len(EVERY_SHAPE) >= 30


@pytest.mark.parametrize("names", GROUPS)
def test_python_and_macml_run_agree_with_and_without_a_crash(tmp_path, names):
    settings = ["mlflow.enabled=false", "checkpoint.every_seconds=0"]
    macml_run = [command("macml-run"), "--out=run", *(f"--set={item}" for item in settings)]
    right, under_python = seen(tmp_path / "python", [sys.executable], names)

    unbroken, done = seen(tmp_path / "unbroken", macml_run[:3], names)
    assert (unbroken, done.stdout) == (right, under_python.stdout)
    assert Run(tmp_path, tmp_path / "unbroken" / "run").summary["verified"]

    turns = {name: random.Random(name).randint(9, 12) for name in names}
    crashed, done = seen(
        tmp_path / "crashed", macml_run, names, ",".join(f"{n}:{t}" for n, t in turns.items())
    )
    run = Run(tmp_path, tmp_path / "crashed" / "run")
    assert run.faults == ["native_crash"] * len(names), done.stderr
    assert crashed == right, done.stderr
    assert "not as it was" not in done.stderr and "another model" not in done.stderr
    if names == QUICK:
        made = sum(event["count"] for event in run.events("StepsEnded"))
        unbroken_steps = sum(
            event["count"] for event in Run(tmp_path, tmp_path / "unbroken" / "run").events("StepsEnded")
        )
        # Keras 2's dropout keeps its state inside an op, so that shape is trained again.
        assert made <= unbroken_steps + 3 + 12 * ("depend on more" in done.stderr)
