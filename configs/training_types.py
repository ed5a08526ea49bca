"""The keys that say how a model is trained. docs/configs.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from macml.configs.limits import (
    Amount,
    Count,
    OneOf,
    Positive,
    Share,
)


@dataclass
class Train:
    epochs: Count = 20
    batch_size: Count = 32
    keep: Annotated[str, OneOf("last", "best")] = "last"
    monitor: str | None = None
    direction: Annotated[str, OneOf("auto", "min", "max")] = "auto"
    metrics: list[Any] | None = None
    class_weight: Any = None
    precision: Annotated[str, OneOf("float32", "mixed_float16", "mixed_bfloat16")] = "float32"
    scale_target: bool = True
    linear_start: bool = False
    score_test: bool = True
    jit_compile: bool | None = None
    steps_per_execution: Count | None = None


@dataclass
class Optimizer:
    _target_: str = MISSING
    learning_rate: Amount = 1e-3
    weight_decay: Amount | None = None
    clipnorm: Positive | None = None
    global_clipnorm: Positive | None = None
    clipvalue: Positive | None = None


@dataclass
class Adam(Optimizer):
    beta_1: Share = 0.9
    beta_2: Share = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False


@dataclass
class Sgd(Optimizer):
    momentum: Share = 0.0
    nesterov: bool = False


@dataclass
class Rmsprop(Optimizer):
    rho: float = 0.9
    momentum: Share = 0.0
    epsilon: float = 1e-7
    centered: bool = False


@dataclass
class Schedule:
    _target_: str | None = None


@dataclass
class Cosine(Schedule):
    _target_: str = "macml.runner.models.schedules.cosine"
    warmup: Share = 0.1
    final: Amount = 0.0


@dataclass
class Piecewise(Schedule):
    _target_: str = "macml.runner.models.schedules.piecewise"
    at: list[Share] = field(default_factory=lambda: [0.5, 0.75])
    factor: Positive = 0.1


@dataclass
class Exponential(Schedule):
    _target_: str = "macml.runner.models.schedules.exponential"
    final: Amount = 0.01


@dataclass
class Loss:
    _target_: str | None = None


@dataclass
class AutoLoss(Loss):
    label_smoothing: Share = 0.0


@dataclass
class Huber(Loss):
    _target_: str = "keras.losses.Huber"
    delta: float = 1.0
