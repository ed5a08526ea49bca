"""The callbacks inside TensorFlow, on the test device. Each start is slow, so one serves a whole module."""

import pytest

from harness import pytest_on_device

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def test_the_parity_check(tmp_path):
    pytest_on_device("tests/callbacks/parity_on_device.py", tmp_path, stuck_random={"amount": 0})


def test_the_monitors(tmp_path):
    pytest_on_device("tests/callbacks/monitors_on_device.py", tmp_path, missing_addn=True)
