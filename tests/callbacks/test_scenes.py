"""The callbacks inside TensorFlow, on the test device. Each start is slow, so it plays many scenes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import device

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


@pytest.mark.parametrize(
    ("script", "kernels"),
    [("parity_scenes.py", {"stuck_random": {"amount": 0}}), ("monitor_scenes.py", {"missing_addn": True})],
    ids=["parity", "monitors"],
)
def test_every_scene_passes(script, kernels, tmp_path):
    environment = os.environ | device.environment(tmp_path, **kernels)
    command = [sys.executable, Path(__file__).with_name(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert device.kernel_calls(tmp_path)["steps"] > 0
