"""Clean installs, which need the package index."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from macml.runner.policy.stacks import problems

pytestmark = pytest.mark.full

ROOT = Path(__file__).parent.parent
UV = shutil.which("uv") or ROOT / "build" / "uv" / "bin" / "uv"


def run(*line, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, line)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("python", "extra"),
    [("3.10", None), ("3.11", None), ("3.12", None), ("3.10", "legacy"), ("3.11", "legacy")],
)
def test_each_stack_resolves_for_apple_silicon_to_versions_that_fit(python, extra):
    target = [
        "--python-platform",
        "aarch64-apple-darwin",
        "--python-version",
        python,
        *["--extra", extra] * bool(extra),
    ]
    pins = run(
        UV, "pip", "compile", "-q", "pyproject.toml", *target, cwd=ROOT, MACOSX_DEPLOYMENT_TARGET="14.0"
    )
    versions = dict(re.findall(r"^([\w-]+)==(\S+)", pins, re.MULTILINE))
    assert versions["keras"].startswith("2.15" if extra else "3.")
    assert problems({"os": "macOS 14.0", "chip": "Apple M1", "python": python, **versions}) == []


@pytest.mark.tensorflow
def test_all_four_commands_work_from_a_git_url(tmp_path):
    run(UV, "venv", "-q", "--python", "3.11", "env", cwd=tmp_path)
    run(
        UV,
        "pip",
        "install",
        "-q",
        "--python",
        "env",
        f"macml-train @ git+{ROOT.resolve().as_uri()}",
        cwd=tmp_path,
    )
    programs = tmp_path / "env" / "bin"
    shutil.copy(ROOT / "examples" / "own_table" / "wine.csv", tmp_path)

    table = ["data=table", "data.path=wine.csv", "data.target=cultivar", "hydra.run.dir=run"]
    assert "tensorflow-metal is not installed" in run(programs / "macml-train", *table, cwd=tmp_path)
    assert (tmp_path / "run" / "report.html").exists()
    assert "Wrote 178 rows" in run(
        programs / "macml-predict", "run=run", "input=wine.csv", "output=o.csv", cwd=tmp_path
    )
    assert "Held-out accuracy" in run(
        programs / "macml-run", ROOT / "examples/plain_script/train.py", cwd=tmp_path
    )
    assert "Nothing is wrong" in run(programs / "macml-doctor", cwd=tmp_path)
