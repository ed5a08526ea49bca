"""What `inputs.json` holds: how a model takes its raw input, and what its outputs mean.

A data source starts the description, assembling the model completes it, and prediction, the report and a
logged model read it. Which keys are present depends on the kind of data, so all are optional here.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

Kind = Literal["number", "date", "clock", "label", "empty"]
Rules = Literal["words", "bert", "format_1"]
"""How text is cut into words: for a fitted vocabulary, as a BERT vocabulary expects, or as format 1 did."""


class FeatureStep(TypedDict, total=False):
    """How one column of a table becomes inputs of the model."""

    name: str
    kind: Kind
    categories: list[str]
    """For labels: those that get an input each."""
    rare_gaps: list[str]
    """For labels: those that are too rare for an input of their own, and that pandas reads as NaN."""
    mean: float
    scale: float | None
    """None for a column that never varied."""
    flag_missing: bool
    """Whether one more input says that the cell is missing."""


class Encoding(TypedDict, total=False):
    """How the rows of a table, a series or a text become inputs of the model."""

    reading: dict[str, Any]
    """A `Reading`, as JSON. Format 1 has `decimal` and `date_format` in its place."""
    decimal: str | None
    date_format: str | None
    id: str | None
    group: str | None
    time: str | None
    features: list[FeatureStep]

    # For a series.
    window: int
    horizon: int
    order_by: list[str]

    # For text.
    text: str
    vocabulary: list[str]
    length: int
    lowercase: bool
    rules: Rules


class Head(TypedDict, total=False):
    """What one of the model's outputs predicts."""

    name: str
    size: int
    task: str
    """One of "classification", "multilabel" or "regression". A whole model may also be "several" or "unsupervised"."""
    classes: list[str]
    targets: list[str] | None
    output_shape: Any
    """The shape of one example's output, or None for a model that cannot be called."""
    outputs: Any
    """One of "logits", "probabilities" or "values". A model with several outputs has a dict of these by name."""


class Description(Head, total=False):
    """A whole model. With one output it is its own `Head`, and with several it lists them as `heads`."""

    format: int
    kind: str
    """One of "table", "series", "text", "images" or "arrays"."""
    encoding: Encoding
    inputs: Any
    """The `shape` and `dtype` of one example, or a list or a dict of those."""
    heads: list[Head]
