"""The checks for a Mac must themselves work, so they are run against the test device."""

import subprocess
import sys

import pytest

from harness import TESTS, environment

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]


def checks(folder, faults, *choice):
    line = [sys.executable, "-m", "pytest", "-q", f"--basetemp={folder / 'checks'}", "tests/metal/checks.py"]
    env = environment(folder, faults)
    done = subprocess.run([*line, *choice], cwd=TESTS.parent, env=env, capture_output=True, text=True)
    return done, done.stdout.partition("Please send us")[2]


def test_they_pass_on_a_gpu_with_the_known_faults_and_report_them(tmp_path):
    done, report = checks(tmp_path, {"metal": True, "bad_fusion": True, "ignore_masks": True})
    assert (done.returncode, report.count("| passed |")) == (0, 11), done.stdout
    assert "off the CPU's" in report and "| Dense with ReLU" in report


def test_they_fail_on_other_kernels_and_on_a_fault_that_a_run_survives(tmp_path):
    done, report = checks(tmp_path, {}, "-k", "table or first")
    assert (done.returncode, report.count("| failed |")) == (1, 2), done.stdout
