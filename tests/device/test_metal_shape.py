import os
import subprocess
import sys

import pytest

import device

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def test_every_scene_passes(tmp_path):
    environment = os.environ | device.environment(tmp_path, metal=True)
    command = [sys.executable, "-m", "device.metal_scenes"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
