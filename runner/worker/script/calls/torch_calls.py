"""What `Calls` does only under PyTorch: it counts the updates of PyTorch's own optimizers as steps too."""

from __future__ import annotations

from typing import Any

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from macml.runner.worker.backends.torch.backend import torch_of
from macml.runner.worker.backends.torch.model_step import TorchStep
from macml.runner.worker.errors import is_raised_by_mps
from macml.runner.worker.script.calls.calls import Calls, Stock


class TorchCalls(Calls):
    """Guards the calls of a script whose Keras computes with PyTorch."""

    def install(self) -> None:
        """Patch Keras's calls, and also hear of each update by one of PyTorch's optimizers."""
        super().install()
        register_optimizer_step_post_hook(self._count_update)

    def _count_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        """Count the update that a PyTorch optimizer has just made as a step of a hand-written loop."""
        self.has_stepped = True
        self._update(lambda optimizer: None, optimizer)

    def _is_outside_steps(self) -> bool:
        """Return whether no step is running, and Keras is not merely working out shapes."""
        return not torch_of(self._guard).is_in_step and not _is_symbolic()

    def _is_the_devices_error(self, error: BaseException) -> bool:
        """Return whether this is one of the errors that MPS is known to raise for sound code."""
        return is_raised_by_mps(error)

    def _is_computed(self, value: Any) -> bool:
        """Return whether a value is a tensor with real numbers in it, and not one that only has a shape."""
        return isinstance(value, torch.Tensor) and not value.is_meta

    def _leave_gpu_if_hidden(self) -> None:
        """Switch the plan to the CPU if the script has chosen that for Keras."""
        torch_of(self._guard).leave_gpu_if_unused()

    def _create_step(self, model: keras.Model, name: str, stock: Stock) -> TorchStep:
        """Return the stand-in for one of a model's step functions."""
        return TorchStep(torch_of(self._guard), model, name, stock)


def _is_symbolic() -> bool:
    """Return whether Keras is running code only to learn the shapes of its results."""
    return keras.src.backend.common.symbolic_scope.in_symbolic_scope()
