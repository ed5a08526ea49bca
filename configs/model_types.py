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
    """The key of every model."""

    _target_: str = MISSING
    """The import path of the function that builds the model."""


@dataclass
class Mlp(Model):
    """The keys of a network of dense layers."""

    _target_: str = "macml.runner.models.mlp.build"
    units: Count = 128
    """The width of each hidden layer."""
    layers: Count = 2
    """The number of hidden layers."""
    activation: str = "relu"
    """The name of the Keras activation after each hidden layer."""
    dropout: Share = 0.0
    """The dropout rate after each hidden layer."""


@dataclass
class Cnn(Model):
    """The keys of a small convolutional network."""

    _target_: str = "macml.runner.models.cnn.build"
    filters: list[Count] = field(default_factory=lambda: [32, 64])
    """The number of filters of each convolution, each of which is followed by a pooling."""
    units: Count = 128
    """The width of the dense layer after the convolutions."""
    dropout: Share = 0.3
    """The dropout rate before the output layer."""


@dataclass
class Resnet(Model):
    """The keys of the CIFAR ResNet."""

    _target_: str = "macml.runner.models.resnet.build"
    depth: Depth = 20
    """The number of layers, which is 6n + 2 for n blocks in each stage."""
    width: Count = 16
    """The number of filters in the first stage. Each later stage doubles it."""
    weight_decay: Amount = 1e-4
    """The weight decay, applied as an L2 penalty on the kernels."""
    batch_norm_momentum: Share = 0.9
    """The momentum of batch normalisation's running statistics."""


@dataclass
class WhitenedCnn(Model):
    """The keys of a convolutional network behind a fixed whitening layer."""

    _target_: str = "macml.runner.models.whitened_cnn.build"
    filters: list[Count] = field(default_factory=lambda: [32, 96, 192])
    """The number of filters in each block of two convolutions and a pooling."""
    activation: Annotated[str, OneOf("relu", "gelu")] = "relu"
    """The activation after each convolution."""
    weight_decay: Amount = 1e-3
    """The weight decay, applied as an L2 penalty on the kernels."""


@dataclass
class Recurrent(Model):
    """The keys of stacked recurrent layers."""

    _target_: str = "macml.runner.models.recurrent.build"
    cell: Annotated[str, OneOf("lstm", "gru", "simple_rnn")] = MISSING
    """The kind of recurrent layer."""
    units: Count = 64
    """The size of each layer's state."""
    layers: Count = 1
    """The number of recurrent layers."""
    dropout: Share = 0.0
    """The dropout rate after each recurrent layer."""
    bidirectional: bool = False
    """Whether each layer reads the sequence in both directions."""


@dataclass
class Tcn(Model):
    """The keys of a temporal convolutional network."""

    _target_: str = "macml.runner.models.tcn.build"
    filters: Count = 32
    """The number of filters of every convolution."""
    kernel_size: Count = 3
    """How many steps each convolution reads."""
    dilations: list[Count] = field(default_factory=lambda: [1, 2, 4, 8])
    """The dilation rate of each residual block."""
    dropout: Share = 0.0
    """The rate of spatial dropout after each convolution."""


@dataclass
class Transformer(Model):
    """The keys of a BERT-style encoder."""

    _target_: str = "macml.runner.models.transformer.build"
    width: Count = 64
    """The size of each token's vector, which must be a multiple of `heads`."""
    layers: Count = 2
    """The number of encoder blocks."""
    heads: Count = 2
    """The number of attention heads in each block."""
    dropout: Share = 0.1
    """The dropout rate after each attention and feed-forward part."""


@dataclass
class Application(Model):
    """The keys of a `keras.applications` model under a new head."""

    _target_: str = "macml.runner.models.application.build"
    name: str = MISSING
    """The model's name in `keras.applications`, such as ResNet50."""
    weights: Annotated[str, Exists("imagenet")] | None = "imagenet"
    """The weights to start from: `imagenet`, a file, or None for random ones."""
    trainable: bool | None = None
    """Whether the base model learns. None freezes pretrained weights and trains random ones."""
    size: Count | None = None
    """The side of the square to which the model resizes each image. None does not resize."""
    augment: bool = False
    """Whether to flip the images and vary their contrast and brightness at random."""
    dropout: Share = 0.0
    """The dropout rate before the output layer."""


@dataclass
class Saved(Model):
    """The keys of a saved model that is trained further."""

    _target_: str = "macml.runner.models.saved.build"
    path: Existing = MISSING
    """A .keras or .h5 file, or the folder of a run or a sweep."""
    imports: list[str] = field(default_factory=list)
    """The modules that define the model's own layers."""
    trainable: Annotated[
        Any, Range("null, true, false or a count of layers", lambda n: n >= 0 and n % 1 == 0)
    ] = None
    """Which layers learn: all, none, or this many of the last. None leaves them as they were saved."""
    new_head: bool = False
    """Whether to replace the last Dense layer with a new one that fits this data's targets."""
