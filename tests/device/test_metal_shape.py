import pytest

from harness import pytest_on_device

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def test_the_device_that_is_shaped_like_metal(tmp_path):
    pytest_on_device("tests/device/metal_on_device.py", tmp_path, metal=True)
