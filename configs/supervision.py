"""The types of the config keys that steer the supervisor. `None` leaves a choice to its adaptive rule."""

from dataclasses import dataclass
from typing import Annotated

from macml.configs.limits import (
    AT_LEAST_ONE,
    Amount,
    Positive,
    Whole,
)


@dataclass
class Fallback:
    enabled: bool = True
    start_with: list[str] | None = None
    race: bool = True
    remember: bool = True
    parity: bool = True
    strict: bool = True
    max_slowdown: Annotated[float, AT_LEAST_ONE] | None = None
    max_restarts: Whole | None = None
    allow_inexact_micro_batch: bool = False


@dataclass
class Monitor:
    hang_seconds: Positive | None = None
    memory_limit_mb: Positive | None = None


@dataclass
class Checkpoint:
    every_seconds: Amount | None = None
    allow_changed_model: bool = False


@dataclass
class Mlflow:
    enabled: bool = True
    tracking_uri: str | None = None
    experiment: str = "macml"
    run_name: str | None = None
