"""These tests run in `.venv-torch`, which has PyTorch and no TensorFlow."""

from macml.runner import machine

collect_ignore_glob = [] if machine.installed("torch") else ["test_*.py"]
