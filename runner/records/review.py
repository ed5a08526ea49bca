"""What `review.json` holds. A worker writes it beside `validation.csv`, and the report reads it."""

from __future__ import annotations

from typing import Any, TypedDict


class Timeline(TypedDict):
    """Where in `validation.csv` the last forecasts of a series lie, and their times."""

    first: int
    times: list[float]
    are_dates: bool


class Importance(TypedDict):
    """How much worse the model scores on some rows of a table when each column is shuffled."""

    metric: str
    rows: int
    columns: list[tuple[str, float, float]]
    """Each column's name, with the mean and the spread of its effect, the greatest first."""


class Mistake(TypedDict, total=False):
    """A confident wrong class or a value that is far off, with its picture or its text if it has one."""

    id: str
    line: int
    """Its line in the file, for a table that has no ids of its own."""
    truth: str | float
    answer: str | float
    confidence: float
    """For a class."""
    error: float
    """For a value of the first target: the answer minus the truth."""
    picture: Any
    """Pixels while it is gathered, and a PNG in base64 once it is stored."""
    text: str


class Review(TypedDict):
    """All that the report shows of the held-out examples, apart from the answers themselves."""

    format: int
    split: str
    mistakes: list[Mistake]
    timeline: Timeline | None
    importance: Importance | None
