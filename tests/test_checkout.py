"""What someone meets who works in a checkout on a Mac: the Makefile, the tests and the workflow."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import TESTS

ROOT = TESTS.parent


@pytest.mark.parametrize("name", [".venv", ".venv-legacy"])
def test_an_environment_lies_in_no_dot_folder(tmp_path, name):
    """iCloud marks what is in one as hidden, and Python then skips the .pth file of an editable install."""
    subprocess.run(["make", "-f", ROOT / "Makefile", name], cwd=tmp_path, check=True, capture_output=True)
    real = (tmp_path / name).resolve(strict=True).relative_to(tmp_path.resolve())
    assert [part for part in real.parts if part.startswith(".")] == []


def test_the_tests_pass_beside_tensorflow_metal_and_under_nohup(tmp_path):
    for found in (TESTS / "device" / "mac").glob("*.dist-info"):
        shutil.copytree(found, tmp_path / "site" / found.name)
    chosen = ["tests/supervisor/test_supervise.py", "-k", "SIGHUP or wrong"]
    line = ["nohup", sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'inner'}", *chosen]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_where_the_device_cannot_be_built_its_tests_are_skipped(monkeypatch):
    from device import build

    monkeypatch.setattr(build.platform, "system", lambda: "Darwin")
    with pytest.raises(pytest.skip.Exception, match="Linux"):
        build.built.__wrapped__()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_is_sound():
    done = subprocess.run(["actionlint", *ROOT.glob(".github/workflows/*")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
