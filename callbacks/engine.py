"""`Engine`: one step function, as one device computes it. Checks, timings and races know nothing else of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from macml.callbacks.events import Fault


class CannotCompare(Exception):
    """Raised when no check of a step is possible. The message says why."""


class NotYetComparable(CannotCompare):
    """The step cannot be checked until it has really run once."""


@dataclass(frozen=True, eq=False)
class Value:
    """A copy of one variable, or of something else that a step starts from."""

    array: np.ndarray
    name: str = "a variable"
    is_weight: bool = False


State = Mapping[int, Value]
"""By the `id` of each variable's TensorFlow handle, which all engines of one model share."""


class TrialResult(NamedTuple):
    """What one trial step gave: its outputs, its gradients and the variables after it."""

    outputs: Sequence[np.ndarray]
    gradients: Sequence[np.ndarray]
    """As the optimizer is given them."""
    state: Mapping[int, np.ndarray]
    """What it has written, as it is after the step."""
    gradient_names: Sequence[str] = ()


class Engine(Protocol):
    """One step function, as one device computes it.

    Between steps the state lies in the model's own variables, so writing those writes the engine's.
    """

    name: str
    """Its device as events name it: "cpu", "gpu" or "mlx"."""

    def step(self, batch: Any) -> Any:
        """Make a real step, and return its outputs."""

    def read(self, batch: Any) -> State:
        """Return a copy of all the state that a step on this batch would start from."""

    def trial(self, batch: Any, state: State, gradients: Sequence[np.ndarray] = ()) -> TrialResult:
        """Make a step from `state` with fixed random draws, keep nothing of it, and return what it gave.

        A reference updates by `gradients`.
        """

    def rehearse(self, batch: Any) -> float:
        """Make a step, keep nothing of it, and return the seconds that it took."""

    def reference(self, batch: Any) -> Engine:
        """Return the engine that computes the same step on TensorFlow's CPU."""

    def diagnose(self, fault: Fault | None, differing: Callable[[Engine], list[int]]) -> Fault | None:
        """Narrow a fault down to a layer or an op, or find one that trials hide.

        `differing` gives another engine's wrong outputs.
        """
