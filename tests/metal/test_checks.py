"""The checks for a Mac must themselves work, so they are run against the test device."""

import subprocess
import sys

import pytest

from harness import TESTS, environment

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]


def test_they_pass_and_report_the_fault_of_a_gpu_that_fuses_wrongly(tmp_path):
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--basetemp={tmp_path / 'checks'}",
        "tests/metal/checks.py",
    ]
    env = environment(tmp_path, {"bad_fusion": True})
    done = subprocess.run(line, cwd=TESTS.parent, env=env, capture_output=True, text=True)
    report = done.stdout.partition("Please send us")[2]
    assert (done.returncode, report.count("| passed |")) == (0, 6), done.stdout
    assert "off the CPU's" in report and "| Dense with ReLU" in report
