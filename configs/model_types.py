"""The keys of each model. docs/models.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from macml.configs.limits import (
    Amount,
    Count,
    Existing,
    Exists,
    OneOf,
    Range,
    Share,
)

Depth = Annotated[int, Range("6n + 2, such as 8, 20, 32 or 56", lambda value: value >= 8 and value % 6 == 2)]


@dataclass
class Model:
    _target_: str = MISSING


@dataclass
class Mlp(Model):
    _target_: str = "macml.runner.models.mlp.build"
    units: Count = 128
    layers: Count = 2
    activation: str = "relu"
    dropout: Share = 0.0


@dataclass
class Cnn(Model):
    _target_: str = "macml.runner.models.cnn.build"
    filters: list[Count] = field(default_factory=lambda: [32, 64])
    units: Count = 128
    dropout: Share = 0.3


@dataclass
class Resnet(Model):
    _target_: str = "macml.runner.models.resnet.build"
    depth: Depth = 20
    width: Count = 16
    weight_decay: Amount = 1e-4
    batch_norm_momentum: Share = 0.9


@dataclass
class WhitenedCnn(Model):
    _target_: str = "macml.runner.models.whitened_cnn.build"
    filters: list[Count] = field(default_factory=lambda: [32, 96, 192])
    activation: Annotated[str, OneOf("relu", "gelu")] = "relu"
    weight_decay: Amount = 1e-3


@dataclass
class Recurrent(Model):
    _target_: str = "macml.runner.models.recurrent.build"
    cell: Annotated[str, OneOf("lstm", "gru", "simple_rnn")] = MISSING
    units: Count = 64
    layers: Count = 1
    dropout: Share = 0.0
    bidirectional: bool = False


@dataclass
class Tcn(Model):
    _target_: str = "macml.runner.models.tcn.build"
    filters: Count = 32
    kernel_size: Count = 3
    dilations: list[Count] = field(default_factory=lambda: [1, 2, 4, 8])
    dropout: Share = 0.0


@dataclass
class Transformer(Model):
    _target_: str = "macml.runner.models.transformer.build"
    width: Count = 64
    layers: Count = 2
    heads: Count = 2
    dropout: Share = 0.1


@dataclass
class Application(Model):
    _target_: str = "macml.runner.models.application.build"
    name: str = MISSING
    weights: Annotated[str, Exists("imagenet")] | None = "imagenet"
    trainable: bool | None = None
    """`None` freezes pretrained weights and trains random ones."""
    size: Count | None = None
    augment: bool = False
    dropout: Share = 0.0


@dataclass
class Saved(Model):
    _target_: str = "macml.runner.models.saved.build"
    path: Existing = MISSING
    """A .keras or .h5 file, or the folder of a run or a sweep."""
    imports: list[str] = field(default_factory=list)
    trainable: Annotated[
        Any, Range("null, true, false or a count of layers", lambda n: n >= 0 and n % 1 == 0)
    ] = None
    new_head: bool = False
