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
    """The keys of every data source."""

    _target_: str = MISSING
    """The import path of the function that loads the data."""
    validation: Share | None = None
    """The fraction to validate on. None takes the source's own held-out part, or else a fifth."""
    test: Share = 0.0
    """The fraction that is held out and scored once, at the end."""
    limit: Count | None = None
    """The most training examples to use, chosen at random. None uses all."""
    split_seed: Seed = 0
    """The seed of the split. It is apart from `seed`, so that all seeds are judged on the same examples."""
    folds: Annotated[int, Range("at least 2", lambda value: value >= 2)] | None = None
    """The number of folds for cross-validation. None makes a single split."""
    fold: int | None = None
    """The fold to validate on, from 0. Without it, `folds` makes a sweep over all of them."""
    splitter: Annotated[str, OneOf("auto", "kfold", "stratified", "group", "time")] = "auto"
    """How the folds are cut. `auto` goes by time, group or class, whichever the data has first."""


@dataclass
class Bundled(Source):
    """The keys of a data set that ships inside scikit-learn."""

    _target_: str = "macml.runner.data.bundled.load"
    name: str = MISSING
    """Which data set to load: `digits` or `diabetes`."""


@dataclass
class Published(Source):
    """The keys of CIFAR, MNIST and Fashion-MNIST."""

    name: str = MISSING
    """Which data set to load: `cifar10`, `cifar100`, `mnist` or `fashion_mnist`."""
    root: Existing | None = None
    """A folder or archive that holds the data. None downloads the official files."""
    url: str | None = None
    """A mirror of the folder that holds the official files."""
    crop_padding: Whole = 0
    """The most pixels by which a training image is shifted at random."""
    flip: bool = False
    """Whether to mirror half of the training images, at random."""
    format: Annotated[int, OneOf(1, 4)] = 4
    """With 4, the images that `limit` leaves out are not read. A stored job without this key read them all."""


@dataclass
class Images(Source):
    """The keys of a folder of images."""

    _target_: str = "macml.runner.data.images.load"
    root: Existing = MISSING
    """A folder or archive with a folder of images for each class."""
    labels: Existing | None = None
    """A table that gives each image its class, in place of a folder for each."""
    target: str | None = None
    """The column of `labels` that holds the classes, if it has others too."""
    size: list[Count] | None = None
    """The height and width to resize to. None keeps their own if all agree and are small, or else takes 128."""
    channels: Annotated[int, OneOf(1, 3)] = 3
    """3 for colour, or 1 for grey."""
    crop_padding: Whole = 0
    """The most pixels by which a training image is shifted at random."""
    flip: bool = False
    """Whether to mirror half of the training images, at random."""
    skip_broken: bool = False
    """Whether to leave out broken files, which are otherwise an error."""
    cache_limit_gb: Amount = 8.0
    """The largest cache of decoded images, in GB. More images than fit are decoded as they are used."""
    format: Annotated[int, OneOf(1, 4)] = 4
    """With 4, the images that `limit` leaves out are not read. A stored job without this key read them all."""


@dataclass
class Tabular(Source):
    """The keys of every source that reads a table."""

    path: Existing = MISSING
    """The file to read or, for text, a folder of .txt files for each class."""
    target: Any = MISSING
    """The column to predict, or a list of them. -1 is the last column."""
    task: Task = "auto"
    """Whether the target holds classes or values. `auto` decides from its cells."""
    id: str | None = None
    """The column that names a row in predictions."""
    group: str | None = None
    """A column whose rows of one value stay on one side of the split."""
    time: str | None = None
    """The column of times. The latest rows are held out."""
    delimiter: str | None = None
    """One character, `tab`, or `space` for any run of spaces. None detects it."""
    decimal: Annotated[str, OneOf(".", ",")] | None = None
    """The decimal mark. None detects it."""
    encoding: str | None = None
    """The file's text encoding, such as `mac_roman`. None detects it."""
    header_row: Whole | None = None
    """The row that holds the names, counted from 1, or 0 for a file with no header. None detects it."""
    date_format: str | None = None
    """The layout of the dates, as in Python's `strptime`. None detects it."""
    sheet: str | None = None
    """The sheet of a workbook. None takes the first that has the target."""
    missing: list[str] | None = None
    """Marks for a missing value, beside the usual ones. Unless it is set, a number that looks like one stops the run."""
    drop_unlabelled: bool = False
    """Whether to leave out rows with no target, which are otherwise an error."""
    format: Annotated[int, OneOf(1, 2, 3, 4)] = 4
    """The rules by which cells are read. A stored job without this key was trained by those of format 1."""


@dataclass
class Table(Tabular):
    """The keys of a table with one example in each row."""

    _target_: str = "macml.runner.data.table.load"
    features: list[str] | None = None
    """The columns to learn from. None chooses them."""
    drop: list[str] = field(default_factory=list)
    """The columns to leave out."""
    categorical: list[str] = field(default_factory=list)
    """The columns to read as labels, whatever they look like."""
    numeric: list[str] = field(default_factory=list)
    """The columns to read as numbers, whatever they look like."""
    max_categories: Count = 100
    """How many of a column's commonest labels are told apart. The rarer ones count as one."""


@dataclass
class Series(Table):
    """The keys of sliding windows over the rows of a table."""

    _target_: str = "macml.runner.data.series.load"
    window: Count = 24
    """How many consecutive rows make one example."""
    horizon: Whole = 1
    """How many rows after the window's end its target lies."""
    stride: Count = 1
    """How many rows lie between the starts of two windows."""
    split_by: Annotated[str, OneOf("time", "group")] = "time"
    """Whether to hold out the latest windows, or whole groups."""


@dataclass
class Text(Tabular):
    """The keys of texts to classify or score."""

    _target_: str = "macml.runner.data.text.load"
    target: Any = None
    """The column to predict. A folder for each class needs none."""
    text: str | None = None
    """The column that holds the text, if several could be meant."""
    length: Count = 128
    """How many tokens each text is cut or padded to."""
    vocabulary_size: Count = 20_000
    """The most tokens in a vocabulary that is fitted to the training texts."""
    vocabulary: Existing | None = None
    """A BERT `vocab.txt` of word pieces, to be used in place of a fitted vocabulary."""
    lowercase: bool = True
    """Whether to lowercase the text and drop its accents."""


@dataclass
class Arrays(Source):
    """The keys of arrays in files."""

    _target_: str = "macml.runner.data.arrays.load"
    path: Existing = MISSING
    """An .npz, .npy or IDX file with the inputs, and perhaps the targets."""
    labels: Existing | None = None
    """A separate file of targets."""
    groups: Existing | None = None
    """A file with each example's group. A group stays on one side of the split."""
    task: Task = "auto"
    """Whether the targets are classes or values. `auto` decides from them."""


@dataclass
class CustomData(Source):
    """The keys beside the arguments of the user's own function."""

    task: Task = "auto"
    """Whether the targets are classes or values. `auto` decides from them."""
    classes: list[str] | None = None
    """The names of the classes, in the order of their numbers. A stream of classes needs them."""
    steps: Count | None = None
    """How many batches make an epoch, for a stream that never ends."""
    validation_steps: Count | None = None
    """How many batches to validate on, for a stream that never ends."""
