"""What the ladder knows of earlier attempts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from macml.callbacks.events import Fault
from macml.runner.policy.plan import Plan


@dataclass(frozen=True)
class Attempt:
    """One attempt that met a fault, as the ladder sees it."""

    plan: Plan
    fault: Fault
    remedy: str | None = None
    """The remedy that began it, in answer to the fault before."""
    alive: bool = False
    """The worker could go on in spite of the fault."""
    first_step: int = 0
    steps_done: int = 0
    steps_kept: int = 0
    """The steps that a checkpoint holds, or will hold once a live worker is stopped."""
    steps_left: int | None = None
    seconds: float = 0.0
    seconds_per_step: float | None = None
    cpu_seconds_per_step: float | None = None
    batch_size: int | None = None
    random_layers: tuple[str, ...] = ()
    unfit_remedies: Mapping[str, str] = field(default_factory=dict)
    mlx_seconds_per_step: float | None = None
    under_torch: bool = False
    """Keras computed with PyTorch, for which most remedies mean nothing."""

    @property
    def useful_seconds(self) -> float:
        """Return the time that went into the steps that were kept."""
        return self.steps_kept * (self.seconds_per_step or 0.0)

    @property
    def wasted_seconds(self) -> float:
        """Return the attempt's time that did not go into steps that were kept."""
        return max(0.0, self.seconds - self.useful_seconds)

    @property
    def paid_for_itself(self) -> bool:
        """Return whether more of the attempt's time went into kept steps than was wasted."""
        return self.useful_seconds > self.wasted_seconds


History = tuple[Attempt, ...]


@dataclass(frozen=True)
class Rules:
    """What the user allows."""

    enabled: bool = True
    allow_cpu: bool = True
    race: bool = True
    hang_limit_set: bool = False
    memory_limit_set: bool = False
    most_restarts: int | None = None
    has_mlx: bool = False
    """It is installed, and has a GPU."""
