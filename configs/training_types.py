"""The keys that say how a model is trained. docs/configs.md explains them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class Train:
    epochs: int = 20
    batch_size: int = 32
    keep: str = "last"
    monitor: str | None = None
    metrics: list[Any] | None = None
    class_weight: Any = None
    precision: str = "float32"
    scale_target: bool = True
    score_test: bool = True
    jit_compile: bool | None = None
    steps_per_execution: int | None = None


@dataclass
class Optimizer:
    _target_: str = MISSING
    learning_rate: float = 1e-3
    weight_decay: float | None = None
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    clipvalue: float | None = None


@dataclass
class Adam(Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False


@dataclass
class Sgd(Optimizer):
    momentum: float = 0.0
    nesterov: bool = False


@dataclass
class Rmsprop(Optimizer):
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False


@dataclass
class Schedule:
    _target_: str | None = None


@dataclass
class Cosine(Schedule):
    _target_: str = "macml.runner.models.schedules.cosine"
    warmup: float = 0.1
    final: float = 0.0


@dataclass
class Piecewise(Schedule):
    _target_: str = "macml.runner.models.schedules.piecewise"
    at: list[float] = field(default_factory=lambda: [0.5, 0.75])
    factor: float = 0.1


@dataclass
class Exponential(Schedule):
    _target_: str = "macml.runner.models.schedules.exponential"
    final: float = 0.01


@dataclass
class Loss:
    _target_: str | None = None


@dataclass
class AutoLoss(Loss):
    label_smoothing: float = 0.0


@dataclass
class Huber(Loss):
    _target_: str = "keras.losses.Huber"
    delta: float = 1.0
