"""The contract between the guard and a library that computes steps, such as TensorFlow.

The guard decides when work is checked, raced and saved. A back end knows how. Its constructor chooses the device that
the plan names, applies the plan's remedies and begins to watch. From then on it must hand every piece of GPU work to
the checks: a whole step with `Checks.register_step`, or single ops through `check_ops`.

`tests/worker/backends/test_contract.py` runs every back end through this contract.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from macml.callbacks.events import Fault, FitStarted, PlacementFound

if TYPE_CHECKING:  # A script must not find NumPy loaded, or its own thread settings would have no effect.
    import numpy as np


class WorkWatcher(Protocol):
    """The part of a back end that sees work on the GPU. It is all that the checks know of a back end."""

    @property
    def has_unchecked_ops(self) -> bool:
        """Whether single ops, outside any registered step, have run on the GPU since `check_ops` was last called."""

    def check_ops(self) -> list[str]:
        """Compare each such op with the CPU, report any fault, and return the names of the ops that agreed."""

    def unwatched(self) -> AbstractContextManager[None]:
        """Return a context in which work is the guard's own, and is not taken for the job's."""

    def widen_blame(self, fault: Fault) -> Fault:
        """Return the fault with every layer added that runs the same kernels as those it names."""


class Rivals(Protocol):
    """Copies of the run's training step on other devices, for the race. Nothing that they do harms the run."""

    names: list[str]
    """The devices that can be timed: "cpu", and perhaps "gpu" and "mlx"."""
    failure: str | None
    """Why MLX has dropped out, if it has."""

    def seconds_per_step(self, name: str) -> float:
        """Time the step on the named device. One that cannot run it needs infinitely many seconds."""

    def seconds_without_update(self) -> float:
        """Time the step on the GPU without its optimizer's update, or return infinity if that cannot be done."""

    def close(self) -> None:
        """End any process that was started for the race."""


class Backend(WorkWatcher, Protocol):
    """A library that computes a job's steps, as the guard uses it."""

    @property
    def watches_ops(self) -> bool:
        """Whether it hears each op that runs eagerly on the GPU, so that an eager step counts as seen."""

    @property
    def memory(self) -> Any:
        """The attempt's one `MemoryMonitor`, since a leak may show only across a script's many calls."""

    def versions(self) -> dict[str, str]:
        """Return the versions of the libraries that it has loaded, by their names."""

    def prepare_model(self, model: Any, step: str) -> dict[str, str]:
        """Apply the remedies that need the model, for its "train", "test" or "predict" step.

        Returns the remedies that do not fit this model, each with the reason.
        """

    def running_step(self) -> AbstractContextManager[None]:
        """Return a context inside which all work belongs to one step."""

    def read_state(self, model: Any) -> dict[str, np.ndarray]:
        """Return a copy of the model's weights, optimizer, metrics and random state, by names such as `model/0`."""

    def write_state(self, model: Any, state: dict[str, np.ndarray]) -> None:
        """Give the model a state that `read_state` has returned, on this device or on another."""

    def weights_are_finite(self, model: Any, state: dict[str, np.ndarray] | None = None) -> bool:
        """Return whether no trainable weight is NaN or infinite. A `state` just read spares reading them again."""

    def create_pace_monitor(self, started: FitStarted) -> Any:
        """Return a `StepTimeMonitor` for the steps of one fit call."""

    def find_placement(self, model: Any) -> PlacementFound | None:
        """Return which ops of the latest step have no GPU kernel, or None if that cannot be told."""

    def count_rows(self, batch: Any) -> int:
        """Return the number of examples in a batch, or 0 if it has no tensor."""

    def start_rivals(self, model: Any, batch: Any, deadline: float) -> Rivals:
        """Return copies of the latest training step to be timed, or raise if it has none.

        A rival in another process drops out if it does not answer within `deadline` seconds.
        """

    def leave_gpu(self) -> None:
        """Stop watching, because the plan has changed to the CPU within this process."""
