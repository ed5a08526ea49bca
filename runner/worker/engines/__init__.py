"""What computes a step: one folder for each library, over the contract in `macml.callbacks.engine`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    from macml.callbacks.engine import Engine


class CannotMove(Exception):
    """Raised when a model's step must stay with TensorFlow. The text says why, as a clause about the model."""


class EngineProcess(Protocol):
    """A process in which another library makes the steps of Keras's models."""

    pid: int
    differences: list[str]
    """Sentences about what comes out otherwise than under TensorFlow, for the steps loaded so far."""

    def share_variables(self) -> None:
        """Arrange that whatever reads or writes a variable in this process first gets the value that real
        steps have left.
        """

    def load(self, model: Any, name: str, batch: Any) -> Engine:
        """Return an engine for the model's "train", "test" or "predict" step.

        This, or the first step, may raise CannotMove.
        """

    def close(self) -> None:
        """End the process."""


def start(
    name: str, on_gpu: bool, on_death: Callable[[int], NoReturn], deadline: float | None = None
) -> EngineProcess:
    """Start the runtime of the engine `name`, such as "mlx". With a `deadline` it is silent, and an answer
    that takes longer raises TimeoutError.
    """
    return importlib.import_module(f"{__name__}.{name}.runtime").Runtime(on_gpu, on_death, deadline)
