"""Gathers the marks for a missing value that `data.missing` does not list, for one message about them all."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd

from macml.runner.codec import missing
from macml.runner.codec.reading import Column, Dialect, Notes
from macml.runner.errors import BadInput

_MOST_PLACES = 20


class UnlistedMarks:
    """Collects cells that look like marks for a missing value, such as -999, while a table's columns are read."""

    def __init__(
        self, where: str, dialect: Dialect, notes: Notes, format: int, required: Collection[str]
    ) -> None:
        """Start with no marks found. `required` are the columns in which a gap would be an error."""
        self._where = where
        self._dialect = dialect
        self._notes = notes
        self._required = required
        self._searches_numbers = format > 2 and dialect.missing != []
        self._words: dict[str, missing.Marked] = {}
        self._numbers: dict[str, list[str]] = {}
        self._unmarked: dict[str, np.ndarray] = {}

    def read_and_collect(
        self, read: Callable[..., tuple[Column, Any]], column: pd.Series, *more: Any
    ) -> tuple[Column, Any]:
        """Return what `read` makes of a column, and note any likely marks for a missing value in it.

        If such a mark keeps the column from being read, zeros stand in until `report` refuses the table.
        """
        try:
            how, values = read(column, *more)
        except missing.Marked as error:
            self._words[column.name] = error
            return Column("number"), np.zeros(len(column))
        if self._searches_numbers and how.kind == "number" and (found := missing.among_numbers(values)):
            self._numbers[column.name] = found
        elif how.kind == "number":
            self._unmarked[column.name] = values
        return how, values

    def report(self) -> None:
        """Raise one BadInput about all the likely marks that were found, or only warn about numbers if
        `data.missing` is set.
        """
        words = self._words
        numbers = self._numbers
        if not (words or numbers):
            return
        marks = [
            mark for each in (*(error.marks for error in words.values()), *numbers.values()) for mark in each
        ]
        keys = missing.advice(self._dialect, marks)
        is_in_a_target = any(name in self._required for name in (*words, *numbers))
        more = " data.drop_unlabelled=true" if is_in_a_target else ""
        if len(words) == 1 and not numbers:
            [error] = words.values()
            raise BadInput(str(error).replace(keys, keys + more))
        lines = [f"{error.place} is not a number" for error in words.values()][:_MOST_PLACES]
        if others := list(words)[_MOST_PLACES:]:
            lines.append(f"nor are cells of {', '.join(others)}")
        for found in dict.fromkeys(map(tuple, numbers.values())):
            names = ", ".join(name for name, own in numbers.items() if tuple(own) == found)
            lines.append(f"{' and '.join(found)} lies far below the other values of {names}")
        fix = f"set {keys}{more}"
        if real := self._columns_with_real_values([mark for found in numbers.values() for mark in found]):
            fix = (
                f"empty them in the file, since data.missing would also hide real values of {', '.join(real)}"
            )
        message = f"{self._where}, {'; '.join(lines)}. If such cells mark a missing value, {fix}."
        if words:
            raise BadInput(f"{message} Otherwise correct them.")
        if self._dialect.missing is None:
            raise BadInput(f"{message} If they are real, set 'data.missing=[]'.")
        self._notes.warn(message)

    def _columns_with_real_values(self, marks: list[str]) -> list[str]:
        """Return the columns in which one of these negative numbers lies among other values like it."""
        numbers = [float(mark) for mark in marks]

        def has_real(values: np.ndarray) -> bool:
            """Return whether a mark is among the values, and another value is at least half as far below zero."""
            others = values[~np.isin(values, numbers)]
            return any((values == number).any() and (others < number / 2).any() for number in numbers)

        return [name for name, values in self._unmarked.items() if has_real(values)]
