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
from macml.configs.supervision import Checkpoint, Fallback, Mlflow, Monitor
from macml.configs.training_types import Train


@dataclass
class Sweep:
    objective: str | None = None
    direction: Annotated[str, OneOf("auto", "min", "max")] = "auto"
    repeats: Count = 1
    refit: bool = False
    rerun_failed: bool = False
    prune: bool = False
    max_hours: Positive | None = None


@dataclass
class Config:
    data: Any = MISSING
    model: Any = MISSING
    optimizer: Any = MISSING
    schedule: Any = MISSING
    loss: Any = MISSING
    callbacks: dict[str, Any] = field(default_factory=dict)
    train: Train = field(default_factory=Train)
    seed: Seed = 0
    device: Annotated[str, OneOf("auto", "gpu", "cpu")] = "auto"
    debug: bool = False
    fallback: Fallback = field(default_factory=Fallback)
    monitor: Monitor = field(default_factory=Monitor)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    mlflow: Mlflow = field(default_factory=Mlflow)
    sweep: Sweep = field(default_factory=Sweep)


@functools.cache
def limits() -> dict[str, Limit]:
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
    """Safe to call again."""
    store = ConfigStore.instance()
    store.store(group="types", name="Config", node=Config, package="_global_")
    for module in (data_types, model_types, training_types):
        for name, node in vars(module).items():
            if dataclasses.is_dataclass(node) and node.__module__ == module.__name__:
                store.store(group="types", name=name, node=node)
    # Runs that start in the same second still get a folder each.
    OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)
