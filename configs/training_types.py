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
    """The `train` keys."""

    epochs: Count = 20
    """How many passes to make over the training data."""
    batch_size: Count = 32
    """How many examples make one step."""
    keep: Annotated[str, OneOf("last", "best")] = "last"
    """Whether to export the weights of the last epoch or of the best."""
    monitor: str | None = None
    """The metric that `keep=best` goes by. None means `val_loss`, or `loss` without validation."""
    direction: Annotated[str, OneOf("auto", "min", "max")] = "auto"
    """Whether the monitored metric should be low or high. With `auto`, the metric itself decides."""
    metrics: list[Any] | None = None
    """Keras metrics, by name or `_target_`. None means `accuracy` or `mae`."""
    class_weight: Any = None
    """The weight of each class in the loss: `balanced`, or a map such as `{cat:1,dog:3}`."""
    precision: Annotated[str, OneOf("float32", "mixed_float16", "mixed_bfloat16")] = "float32"
    """The Keras dtype policy in which the model computes."""
    scale_target: bool = True
    """Whether a regression learns standardised targets. It still answers in their own units."""
    linear_start: bool = False
    """Whether a shipped model learns on top of the linear baseline of a table or a series."""
    score_test: bool = True
    """Whether to score the test split at the end, if there is one."""
    jit_compile: bool | None = None
    """Whether to compile the step with XLA. None lets Keras decide."""
    steps_per_execution: Count | None = None
    """How many steps each call of Keras's own step function makes. None runs the steps in bursts."""


@dataclass
class Optimizer:
    """The keys of every optimizer."""

    _target_: str = MISSING
    """The import path of the Keras optimizer."""
    learning_rate: Amount = 1e-3
    """The learning rate, or its peak under a schedule."""
    weight_decay: Amount | None = None
    """The decoupled weight decay. None applies none."""
    clipnorm: Positive | None = None
    """The largest norm of each weight's gradient. None does not clip."""
    global_clipnorm: Positive | None = None
    """The largest norm of all the gradients together. None does not clip."""
    clipvalue: Positive | None = None
    """The largest absolute value of any element of a gradient. None does not clip."""


@dataclass
class Adam(Optimizer):
    """The keys of Adam and AdamW."""

    beta_1: Share = 0.9
    """The decay rate of the running mean of the gradients."""
    beta_2: Share = 0.999
    """The decay rate of the running mean of the squared gradients."""
    epsilon: float = 1e-7
    """The small number that keeps the update's denominator above zero."""
    amsgrad: bool = False
    """Whether to use the AMSGrad variant."""


@dataclass
class Sgd(Optimizer):
    """The keys of stochastic gradient descent."""

    momentum: Share = 0.0
    """The share of the last update that is carried into the next."""
    nesterov: bool = False
    """Whether to use Nesterov momentum."""


@dataclass
class Rmsprop(Optimizer):
    """The keys of RMSprop."""

    rho: float = 0.9
    """The decay rate of the running mean of the squared gradients."""
    momentum: Share = 0.0
    """The share of the last update that is carried into the next."""
    epsilon: float = 1e-7
    """The small number that keeps the update's denominator above zero."""
    centered: bool = False
    """Whether to divide by the gradients' estimated variance, and not by their mean square."""


@dataclass
class Schedule:
    """The key of every learning-rate schedule."""

    _target_: str | None = None
    """The import path of the function that makes the schedule. None keeps the rate constant."""


@dataclass
class Cosine(Schedule):
    """The keys of a linear warm-up that is followed by a cosine decay."""

    _target_: str = "macml.runner.models.schedules.cosine"
    warmup: Share = 0.1
    """The fraction of the run during which the rate rises."""
    final: Amount = 0.0
    """The last rate, as a fraction of the peak."""


@dataclass
class Piecewise(Schedule):
    """The keys of a rate that drops in steps."""

    _target_: str = "macml.runner.models.schedules.piecewise"
    at: list[Share] = field(default_factory=lambda: [0.5, 0.75])
    """The fractions of the run at which the rate drops."""
    factor: Positive = 0.1
    """What the rate is multiplied by at each drop."""


@dataclass
class Exponential(Schedule):
    """The keys of an exponential decay."""

    _target_: str = "macml.runner.models.schedules.exponential"
    final: Amount = 0.01
    """The last rate, as a fraction of the first."""


@dataclass
class Loss:
    """The key of every loss."""

    _target_: str | None = None
    """The import path of the loss. None chooses one from the task."""


@dataclass
class AutoLoss(Loss):
    """The keys of the loss that is chosen from the task."""

    label_smoothing: Share = 0.0
    """The share of each label's probability that is spread evenly over the classes."""


@dataclass
class Huber(Loss):
    """The keys of the Huber loss."""

    _target_: str = "keras.losses.Huber"
    delta: float = 1.0
    """The size of error at which the loss changes from quadratic to linear."""
