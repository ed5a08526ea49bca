"""Every back end through the contract in `guard/backend.py`. The tests themselves are in contract_on_device.py."""

from pathlib import Path

import pytest

from harness import pytest_on_device
from macml.runner import machine

pytestmark = pytest.mark.tensorflow
CONTRACT = Path(__file__).with_name("contract_on_device.py")


@pytest.mark.parametrize(
    ("backend", "faults"),
    [
        ("tensorflow", {"metal": True}),
        pytest.param("mlx", {"mlx": {}}, marks=pytest.mark.skipif(not machine.has_mlx(), reason="needs MLX")),
    ],
)
def test_a_back_end_keeps_the_contract(tmp_path, monkeypatch, backend, faults):
    monkeypatch.setenv("BACKEND_UNDER_TEST", backend)
    pytest_on_device(CONTRACT, tmp_path, **faults)
