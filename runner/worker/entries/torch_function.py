"""The job behind `macml.runner.fit` where the caller's Keras computes with PyTorch."""

from __future__ import annotations

import os
from typing import Any

from macml.runner.worker.guard.attempt import Guard


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Import Keras on PyTorch, and fit the model as `function.py` does."""
    os.environ["KERAS_BACKEND"] = "torch"
    # Each of these imports Keras, which reads that variable.
    from macml.runner.worker.backends.torch.backend import TorchBackend
    from macml.runner.worker.entries.function import fit_model
    from macml.runner.worker.script.calls.torch_calls import TorchCalls

    TorchBackend(guard)
    fit_model(arguments, guard, TorchCalls)
