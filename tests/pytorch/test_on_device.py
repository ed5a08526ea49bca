"""Runs the tests that need the MPS test device in their own process."""

from pathlib import Path

from harness import TESTS, pytest_on_device


def test_the_back_end_keeps_the_contract(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKEND_UNDER_TEST", "torch")
    pytest_on_device(TESTS / "worker/backends/contract_on_device.py", tmp_path, mps={})


def test_the_checks_of_single_ops(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    pytest_on_device(Path(__file__).with_name("ops_on_device.py"), tmp_path, mps={})
