"""The types of the config keys that steer the supervisor. `None` leaves a choice to its adaptive rule."""

from dataclasses import dataclass


@dataclass
class Fallback:
    enabled: bool = True
    start_with: list[str] | None = None
    race: bool = True
    remember: bool = True
    parity: bool = True
    max_slowdown: float | None = None
    max_restarts: int | None = None
    allow_inexact_micro_batch: bool = False


@dataclass
class Monitor:
    hang_seconds: float | None = None
    memory_limit_mb: float | None = None


@dataclass
class Checkpoint:
    every_seconds: float | None = None


@dataclass
class Mlflow:
    enabled: bool = True
    tracking_uri: str | None = None
    experiment: str = "macml"
    run_name: str | None = None
