"""The keys of each data source. docs/data.md explains them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class Source:
    _target_: str = MISSING
    validation: float | None = None
    """A fraction. `None` takes the source's own held-out part, or else a fifth."""
    test: float = 0.0
    limit: int | None = None
    split_seed: int = 0
    """Apart from `seed`, so that runs with different seeds are judged on the same examples."""
    folds: int | None = None
    fold: int | None = None
    """The one to validate on, from 0. Without it, `folds` makes a sweep over all of them."""
    splitter: str = "auto"


@dataclass
class Bundled(Source):
    _target_: str = "macml.runner.data.bundled.load"
    name: str = MISSING


@dataclass
class Published(Source):
    name: str = MISSING
    root: str | None = None
    url: str | None = None
    """A mirror of the folder that holds the official files."""
    crop_padding: int = 0
    flip: bool = False


@dataclass
class Images(Source):
    _target_: str = "macml.runner.data.images.load"
    root: str = MISSING
    size: list[int] | None = None
    channels: int = 3
    crop_padding: int = 0
    flip: bool = False
    skip_broken: bool = False
    cache_limit_gb: float = 8.0


@dataclass
class Tabular(Source):
    path: str = MISSING
    target: Any = MISSING
    """A column, or a list of them."""
    task: str = "auto"
    id: str | None = None
    group: str | None = None
    time: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    date_format: str | None = None
    drop_unlabelled: bool = False


@dataclass
class Table(Tabular):
    _target_: str = "macml.runner.data.table.load"
    features: list[str] | None = None
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    max_categories: int = 100


@dataclass
class Series(Table):
    _target_: str = "macml.runner.data.series.load"
    window: int = 24
    horizon: int = 1
    stride: int = 1
    split_by: str = "time"


@dataclass
class Text(Tabular):
    _target_: str = "macml.runner.data.text.load"
    target: Any = None
    text: str | None = None
    length: int = 128
    vocabulary_size: int = 20_000
    vocabulary: str | None = None
    lowercase: bool = True


@dataclass
class Arrays(Source):
    _target_: str = "macml.runner.data.arrays.load"
    path: str = MISSING
    labels: str | None = None
    groups: str | None = None
    task: str = "auto"


@dataclass
class CustomData(Source):
    task: str = "auto"
    classes: list[str] | None = None
    steps: int | None = None
    validation_steps: int | None = None
