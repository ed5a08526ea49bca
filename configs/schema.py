"""The type of the whole config, and the registration of every type under Hydra's group `types`."""

import dataclasses
import functools
import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from macml.configs import data_types, model_types, training_types
from macml.configs.limits import (
    Count,
    Limit,
    OneOf,
    Positive,
    Seed,
    limits_of,
)
from macml.configs.supervision import CheckpointSettings, Fallback, Mlflow, Monitor, Notify
from macml.configs.training_types import Train


@dataclass
class SweepSettings:
    """The `sweep` keys, which say how the trials of a sweep are repeated, ranked and stopped."""

    objective: str | None = None
    """The metric to rank by. None means `val_loss`, or `loss` without validation."""
    direction: Annotated[str, OneOf("auto", "min", "max")] = "auto"
    """Whether the objective should be low or high. With `auto`, losses and errors should be low."""
    repeats: Count = 1
    """How many trials each candidate gets, with `seed`, `seed + 1` and so on."""
    refit: bool = False
    """Whether to train the winner once more, and score it on the test split."""
    rerun_failed: bool = False
    """Whether `resume=` tries the failed trials again."""
    prune: bool = False
    """Whether to stop the worse trials early."""
    max_hours: Positive | None = None
    """The time within which the sweep stops. None sets no limit."""


@dataclass
class Config:
    """The whole config of `macml-train`."""

    data: Any = MISSING
    """The data source, chosen from the group `data`."""
    model: Any = MISSING
    """The model, chosen from the group `model`."""
    optimizer: Any = MISSING
    """The optimizer, chosen from the group `optimizer`."""
    schedule: Any = MISSING
    """The learning-rate schedule, chosen from the group `schedule`."""
    loss: Any = MISSING
    """The loss, chosen from the group `loss`."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """Keras callbacks by name, each with a `_target_` and its arguments."""
    train: Train = field(default_factory=Train)
    """How long and in what way the model is trained."""
    seed: Seed = 0
    """The seed of the weights, shuffling, dropout and augmentation. The split has `data.split_seed`."""
    device: Annotated[str, OneOf("auto", "gpu", "cpu")] = "auto"
    """Where to train. `gpu` allows every remedy but the move to the CPU, and `cpu` never loads the plugin."""
    debug: bool = False
    """Whether to run in one process with no remedies, so that `breakpoint()` works."""
    fallback: Fallback = field(default_factory=Fallback)
    """What the supervisor may do about a fault or a slow device."""
    monitor: Monitor = field(default_factory=Monitor)
    """When a worker counts as hung or as out of memory."""
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    """When checkpoints are written, and which may be restored."""
    mlflow: Mlflow = field(default_factory=Mlflow)
    """Whether and where the run is logged to MLflow."""
    notify: Notify = field(default_factory=Notify)
    """What to run when the run or the sweep has ended."""
    sweep: SweepSettings = field(default_factory=SweepSettings)
    """How the trials of a sweep are repeated, ranked and stopped."""


@functools.cache
def limits() -> dict[str, Limit]:
    """Return the limit on the values of every config key that has one, by its dotted name."""
    groups = {
        "data": data_types.Source,
        "model": model_types.Model,
        "optimizer": training_types.Optimizer,
        "schedule": training_types.Schedule,
        "loss": training_types.Loss,
    }
    return limits_of(Config) | {
        key: limit for group, kind in groups.items() for key, limit in limits_of(kind, f"{group}.").items()
    }


def register() -> None:
    """Register every config type, and the resolver `unique`, with Hydra. Calling this again is safe."""
    store = ConfigStore.instance()
    store.store(group="types", name="Config", node=Config, package="_global_")
    for module in (data_types, model_types, training_types):
        for name, node in vars(module).items():
            if dataclasses.is_dataclass(node) and node.__module__ == module.__name__:
                store.store(group="types", name=name, node=node)
    # Runs that start in the same second still get a folder each.
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)
