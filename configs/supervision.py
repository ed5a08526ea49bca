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
    """The `fallback` keys, which say what the supervisor may do about a fault or a slow device."""

    enabled: bool = True
    """Whether to apply remedies. With false, faults are only watched for."""
    start_with: list[str] | None = None
    """The remedies of the first attempt. None chooses them from the installed plugin and the model."""
    race: bool = True
    """Whether to time both devices, and move to the faster."""
    remember: bool = True
    """Whether to start on the plan that cured this job before."""
    parity: bool = True
    """Whether to compare the GPU's numbers with the CPU's."""
    strict: bool = True
    """Whether work that cannot be checked runs on the CPU. With false it stays on the GPU, unverified."""
    max_slowdown: Annotated[float, AT_LEAST_ONE] | None = None
    """Stop with a checkpoint if the CPU is more than this many times slower. None never stops."""
    max_restarts: Whole | None = None
    """The most restarts of a run. None means 10 for a script, and no limit otherwise."""
    allow_inexact_micro_batch: bool = False
    """Whether to split batches even where that changes the maths."""


@dataclass
class Monitor:
    """The `monitor` keys, which say when a worker counts as hung or as out of memory."""

    hang_seconds: Positive | None = None
    """How long an ordinary step may take. None means the longer of 30 seconds and 300 steps."""
    memory_limit_mb: Positive | None = None
    """How much memory a worker may use. None means three quarters of the machine's."""


@dataclass
class CheckpointSettings:
    """The `checkpoint` keys, which say when checkpoints are written and which may be restored."""

    every_seconds: Amount | None = None
    """The time between checkpoints. None spends under 1% of the time on them, or 2% in a script."""
    allow_changed_model: bool = False
    """Whether one `resume=` may put the old weights into a model whose code has changed."""


@dataclass
class Notify:
    """The `notify` keys, which say what to run when a run or a sweep has ended."""

    command: str | None = None
    """A shell command, which finds `MACML_STATUS` and `MACML_FOLDER` in its environment. No run stores it."""


@dataclass
class Mlflow:
    """The `mlflow` keys, which say whether and where a run is logged."""

    enabled: bool = True
    """Whether to log to MLflow."""
    tracking_uri: str | None = None
    """The store to log to. None means `MLFLOW_TRACKING_URI`, or else `./mlflow.db`."""
    experiment: str = "macml"
    """The name of the MLflow experiment."""
    run_name: str | None = None
    """The name of the MLflow run. None names it after its folder, the model and the data."""
