"""The keys of each data source. docs/data.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from omegaconf import MISSING

from macml.configs.limits import (
    Amount,
    Count,
    Existing,
    OneOf,
    Range,
    Seed,
    Share,
    Whole,
)

Task = Annotated[str, OneOf("auto", "classification", "regression")]


@dataclass
class Source:
    _target_: str = MISSING
    validation: Share | None = None
    """A fraction. `None` takes the source's own held-out part, or else a fifth."""
    test: Share = 0.0
    limit: Count | None = None
    split_seed: Seed = 0
    """Apart from `seed`, so that runs with different seeds are judged on the same examples."""
    folds: Annotated[int, Range("at least 2", lambda value: value >= 2)] | None = None
    fold: int | None = None
    """The one to validate on, from 0. Without it, `folds` makes a sweep over all of them."""
    splitter: Annotated[str, OneOf("auto", "kfold", "stratified", "group", "time")] = "auto"


@dataclass
class Bundled(Source):
    _target_: str = "macml.runner.data.bundled.load"
    name: str = MISSING


@dataclass
class Published(Source):
    name: str = MISSING
    root: Existing | None = None
    url: str | None = None
    """A mirror of the folder that holds the official files."""
    crop_padding: Whole = 0
    flip: bool = False


@dataclass
class Images(Source):
    _target_: str = "macml.runner.data.images.load"
    root: Existing = MISSING
    labels: Existing | None = None
    """A table that gives each image its class, in place of a folder for each."""
    target: str | None = None
    size: list[Count] | None = None
    channels: Annotated[int, OneOf(1, 3)] = 3
    crop_padding: Whole = 0
    flip: bool = False
    skip_broken: bool = False
    cache_limit_gb: Amount = 8.0


@dataclass
class Tabular(Source):
    path: Existing = MISSING
    target: Any = MISSING
    """A column, or a list of them."""
    task: Task = "auto"
    id: str | None = None
    group: str | None = None
    time: str | None = None
    delimiter: str | None = None
    decimal: Annotated[str, OneOf(".", ",")] | None = None
    encoding: str | None = None
    header_row: Whole | None = None
    """From 1, or 0 for a file with no header."""
    date_format: str | None = None
    sheet: str | None = None
    missing: list[str] | None = None
    """Marks for a missing value, beside the usual ones. Unless it is set, a number that looks like one stops the run."""
    drop_unlabelled: bool = False
    format: Annotated[int, OneOf(1, 2, 3)] = 3
    """The rules by which cells are read. A stored job without this key was trained by those of format 1."""


@dataclass
class Table(Tabular):
    _target_: str = "macml.runner.data.table.load"
    features: list[str] | None = None
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)
    max_categories: Count = 100


@dataclass
class Series(Table):
    _target_: str = "macml.runner.data.series.load"
    window: Count = 24
    horizon: Whole = 1
    stride: Count = 1
    split_by: Annotated[str, OneOf("time", "group")] = "time"


@dataclass
class Text(Tabular):
    _target_: str = "macml.runner.data.text.load"
    target: Any = None
    text: str | None = None
    length: Count = 128
    vocabulary_size: Count = 20_000
    vocabulary: Existing | None = None
    lowercase: bool = True


@dataclass
class Arrays(Source):
    _target_: str = "macml.runner.data.arrays.load"
    path: Existing = MISSING
    labels: Existing | None = None
    groups: Existing | None = None
    task: Task = "auto"


@dataclass
class CustomData(Source):
    task: Task = "auto"
    classes: list[str] | None = None
    steps: Count | None = None
    validation_steps: Count | None = None
