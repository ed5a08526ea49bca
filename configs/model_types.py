"""The keys of each model. docs/models.md explains them."""

from dataclasses import dataclass, field

from omegaconf import MISSING


@dataclass
class Model:
    _target_: str = MISSING


@dataclass
class Mlp(Model):
    _target_: str = "macml.runner.models.mlp.build"
    units: int = 128
    layers: int = 2
    activation: str = "relu"
    dropout: float = 0.0


@dataclass
class Cnn(Model):
    _target_: str = "macml.runner.models.cnn.build"
    filters: list[int] = field(default_factory=lambda: [32, 64])
    units: int = 128
    dropout: float = 0.3


@dataclass
class Resnet(Model):
    _target_: str = "macml.runner.models.resnet.build"
    depth: int = 20
    width: int = 16
    weight_decay: float = 1e-4
    batch_norm_momentum: float = 0.9


@dataclass
class Recurrent(Model):
    _target_: str = "macml.runner.models.recurrent.build"
    cell: str = MISSING
    units: int = 64
    layers: int = 1
    dropout: float = 0.0
    bidirectional: bool = False


@dataclass
class Tcn(Model):
    _target_: str = "macml.runner.models.tcn.build"
    filters: int = 32
    kernel_size: int = 3
    dilations: list[int] = field(default_factory=lambda: [1, 2, 4, 8])
    dropout: float = 0.0


@dataclass
class Transformer(Model):
    _target_: str = "macml.runner.models.transformer.build"
    width: int = 64
    layers: int = 2
    heads: int = 2
    dropout: float = 0.1


@dataclass
class Application(Model):
    _target_: str = "macml.runner.models.application.build"
    name: str = MISSING
    weights: str | None = "imagenet"
    trainable: bool | None = None
    """`None` freezes pretrained weights and trains random ones."""
    size: int | None = None
    augment: bool = False
    dropout: float = 0.0


@dataclass
class Saved(Model):
    _target_: str = "macml.runner.models.saved.build"
    path: str = MISSING
    imports: list[str] = field(default_factory=list)
