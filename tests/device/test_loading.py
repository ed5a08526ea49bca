"""The faults that end a process, which tests that share a process cannot meet."""

import os
import signal
import subprocess
import sys

import pytest

import device

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]
RELUS = "import tensorflow as tf\nfor _ in range(5): tf.nn.relu(tf.constant([1.0]))"


def run(folder, **faults):
    environment = os.environ | device.environment(folder, **faults)
    return subprocess.run([sys.executable, "-c", RELUS], env=environment, capture_output=True, text=True)


def test_an_abort_strikes_once_and_the_counts_survive_it(tmp_path):
    first, second = (run(tmp_path, abort={"relu": 3, "times": 1}) for _ in range(2))
    assert (first.returncode, second.returncode) == (-signal.SIGABRT, 0)
    assert "failed assertion" in first.stderr
    assert device.kernel_calls(tmp_path)["Relu"] == 3 + 5


@pytest.mark.parametrize(
    ("fault", "status", "line"),
    [
        ("load_error", 1, "undefined symbol"),
        ("load_abort", -signal.SIGABRT, "already registered"),
        ("segfault", -signal.SIGSEGV, ""),
        ("command_buffer", 0, "command buffer exited with error status"),
        ("spam", 0, "Plugin optimizer"),
    ],
)
def test_a_fault_shows_as_it_does_on_metal(fault, status, line, tmp_path):
    done = run(tmp_path, **{fault: True})
    assert done.returncode == status and line in done.stderr
