"""Rewrites a column's units, accounting zeros and Excel serials as the plain numbers and dates that `cells.py` reads.

These rules came with format 4. A model of an earlier format never meets them, so its columns read as they did.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import units
from .messages import BadInput
from .reading import Column, Dialect, Notes, setting
from .text_cells import TEXT, floats, matches, parts, sample, text_of, typed_numbers

_MOST_UNITS_NAMED = 6
_MOST_CLASSES = 20
_SERIAL = r"(?P<thousands>[1-6]\d)[,.' \x{a0}\x{202f}]?(?P<rest>\d{3}(?:[.,]\d+)?)"
"""Days since the end of 1899, from 1927 to 2091."""
_SERIAL_OF_1970 = 25_569
_DATE_WORD = re.compile(
    r"\b(dates?|datetime|timestamp|dob|birthday|birthdate|\w*datum|fecha|\w+ed (at|on))\b|^day$|日期|日付"
)
_NOT_A_DATE = re.compile(r"\b(to date|id|key|count|days|since|until|diff|code)\b")


@dataclass(frozen=True)
class Rewritten:
    """A column with plainer cells, and what was learnt on the way."""

    column: pd.Series
    known: Column | None
    """How the column must be read, if that is settled."""
    measure: str | None = None
    dash_is_zero: bool = False


@dataclass(frozen=True)
class ColumnRewriter:
    """Rewrites the columns of one table."""

    where: str
    dialect: Dialect
    notes: Notes
    is_predicting: bool
    targets: Collection[str]
    accounting_columns: Collection[str]
    """The columns in which a dash was padded as Excel pads its accounting zero."""

    def rewrite(self, column: pd.Series, known: Column | None) -> Rewritten:
        """Return the column with plain cells. Raise BadInput if it must hold numbers and mixes their units."""
        if known and known.kind not in ("number", "date"):
            return Rewritten(column, known)
        if (known and known.kind == "date") or (known is None and self._holds_serials(column)):
            return Rewritten(self._with_serials_as_dates(column), known)
        if column.dtype.kind in "iuf":
            return Rewritten(column, known, known.measure if known else None)
        text = text_of(column)
        few = sample(text)
        if known and (self.is_predicting or known.dash_is_zero):
            dash_is_zero = known.dash_is_zero
        else:
            is_written_so = units.dash_means_zero(few) and units.dash_means_zero(text)
            dash_is_zero = is_written_so or column.name in self.accounting_columns
        if dash_is_zero and (is_dash := units.is_dash(text)).any():
            self.notes.warn(
                f"In {column.name}, reading a dash as 0, since the column is written as accounts are. "
                "Empty any cell whose value is unknown."
            )
            text = pc.if_else(is_dash, "0", text)
            column = column.where(~is_dash, 0) if column.dtype == object else _like(column, text)
        may_have_units = (known and (known.measure or known.unit)) or units.are_likely(few)
        # Numbers that come as numbers must not pass through text, where the decimal mark would apply to them.
        if not may_have_units or typed_numbers(column) is not None:
            return Rewritten(column, known, known.measure if known else None, dash_is_zero)
        return replace(self._without_units(column, text, known), dash_is_zero=dash_is_zero)

    def _without_units(self, column: pd.Series, text: pa.Array, known: Column | None) -> Rewritten:
        """Take the one unit off a column's numbers. With several, the column is text or an error."""
        found = units.Quantities.of(text)
        trained = known.measure if known else None
        has_no_measure = not found.names or self.is_predicting or units.is_multiplier(found, text, not known)
        if has_no_measure and not trained:
            return Rewritten(_like(column, found.with_units()), known)
        names = [name for name in found.names if not trained or units.folded(name) != units.folded(trained)]
        names = [trained, *names] if trained else names
        # A bare number is in the column's unit only where the user has said that the column holds numbers.
        others = found.bare.filter(matches(found.bare, r".*[^-+\d.,()e' ].*")) if known else found.bare
        if len(names) == 1 and not len(others):
            return Rewritten(_like(column, found.without(names[0])), known, names[0])
        mix = _describe_mix(names, others)
        if known or (column.name in self.targets and len(found.cells) > _MOST_CLASSES):
            classes = "" if known else " If the column holds classes, set data.task=classification."
            raise BadInput(
                f"{self.where}, column {column.name}: it mixes {mix}, which cannot be compared. "
                f"Convert them all to {names[0]}.{classes}"
            )
        advice = "If it holds amounts, convert them to one unit."
        if len(names) == 1:
            advice = f"If all are in {names[0]}, set {setting('numeric', [column.name])}."
            advice = self.notes.advise("numeric", advice)
        self.notes.warn(f"Reading {column.name} as text, since it mixes {mix}. {advice}".strip())
        return Rewritten(column, Column("label"))

    def _holds_serials(self, column: pd.Series) -> bool:
        """Return whether a column is named as a date, and has Excel's serial numbers and no other numbers."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.\d-]", " ", str(column.name)).lower()
        if not _DATE_WORD.search(words) or _NOT_A_DATE.search(words) or column.name in self.targets:
            return False
        text = text_of(column)
        if not matches(sample(text), _SERIAL).any():
            return False
        is_other_number = matches(text, r"-?\d+(?:[.,]\d+)?") & ~matches(text, _SERIAL)
        if is_other_number.any():
            cell = text[int(is_other_number.argmax())].as_py()
            self.notes.warn(
                f"{column.name} seems to hold Excel's serial numbers of dates, but {cell!r} is none. To get dates, "
                "empty or correct such cells."
            )
        return not is_other_number.any()

    def _with_serials_as_dates(self, column: pd.Series) -> pd.Series:
        """Rewrite each of Excel's serial numbers, such as 45123.5, as an ISO date with its time."""
        text = text_of(column)
        # Under a layout such as %m%d%y, five digits are a date of another kind.
        if re.fullmatch(r"(%\w)+", self.dialect.date_format or "") or not len(text):
            return column
        is_serial = matches(text, _SERIAL)
        if not is_serial.any():
            return column
        found = parts(pc.if_else(is_serial, text, "10000"), _SERIAL)
        days = 1000 * floats(found["thousands"]) + floats(pc.replace_substring(found["rest"], ",", "."))
        seconds = np.rint((days - _SERIAL_OF_1970) * 86_400).astype("datetime64[s]")
        written = pc.cast(pa.array(seconds), pa.string())
        if not self.is_predicting:
            first = int(is_serial.argmax())
            advice = self.notes.advise(
                "numeric", f" If they are no dates, set {setting('numeric', [column.name])}."
            )
            self.notes.warn(
                f"In {column.name}, reading Excel's serial numbers as dates: {text[first].as_py()} is "
                f"{written[first].as_py()[:10]}.{advice}"
            )
        return _like(column, pc.if_else(is_serial, written, text))


def _like(column: pd.Series, text: pa.Array) -> pd.Series:
    """Return `text` as a column with the name and the row numbers of `column`."""
    return pd.Series(pd.array(text, TEXT), column.index, name=column.name)


def _describe_mix(names: list[str], bare: pa.Array) -> str:
    """Return the units of a column as a phrase, with an example of its numbers that have none."""
    listed = names[:_MOST_UNITS_NAMED]
    if len(names) > _MOST_UNITS_NAMED:
        listed.append(f"{len(names) - _MOST_UNITS_NAMED:,} more")
    if len(bare):
        listed.append(f"numbers such as {bare[0].as_py()!r}")
    return f"{', '.join(listed[:-1])} and {listed[-1]}"
