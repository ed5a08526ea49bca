"""Decides what each column of a table holds, and reads it so.

People write numbers and dates in many ways, and a wrong guess would train a model on wrong values in silence.
So a sample of a column suggests its kind, and then every cell must fit that kind. A few odd cells are refused
with their row, many make the column text, and what could be read in two ways is always refused. How each
column was read is recorded, so that a prediction reads it the same way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import dates, missing, numbers
from .description import Kind
from .messages import Ambiguous, BadInput
from .reading import FORMAT, Column, Dialect, Notes, Reading, setting
from .rewriting import ColumnRewriter, Rewritten
from .text_cells import (
    TEXT,
    distinct,
    flags,
    is_present,
    matches,
    sample,
    text_of,
    typed_numbers,
)

_TYPOS = 0.02
"""Up to this share of odd cells are mistakes, and are refused. More make the column text."""
_LARGEST = float(np.finfo(np.float32).max)
_PADDED = r"0\d\d+"
_NOUNS = {"number": "a number", "date": "a date", "clock": "a time of day"}
_ORDERS = {"DMY": ("day", "%d/%m/%Y"), "MDY": ("month", "%m/%d/%Y"), "YMD": ("year", "%y-%m-%d")}
_YES = "true|yes"
_NO = "false|no"
_FEWEST_MEASURES = 10
"""With more different numbers than this, a column is no list of grades such as 0, 1, 2 and 3+."""


class _NotPlain(Exception):
    """Raised when a column whose kind was only guessed is text after all.

    `advice` is the key that would make it numbers.
    """

    def __init__(self, reason: str, advice: str = "") -> None:
        """Keep the reason as the message, and the advice beside it."""
        super().__init__(reason)
        self.advice = advice


@dataclass(frozen=True)
class Cells:
    """Reads the columns of one table. `decimal` is the mark that the table as a whole points to."""

    where: str
    dialect: Dialect
    decimal: str | None
    delimiter: str
    notes: Notes
    trained: Reading | None = None
    strict: bool = False
    """Always use the decimal mark of the training file, since a few rows are too little to detect another."""
    format: int = FORMAT
    targets: Collection[str] = ()
    accounting_columns: Collection[str] = ()
    """The columns in which the file pads a dash as Excel pads its accounting zero."""
    decided: dict[str, Column] = field(default_factory=dict)
    """How each column has been read."""

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        where: str,
        dialect: Dialect,
        delimiter: str = "",
        notes: Notes | None = None,
    ) -> Cells:
        """Return a reader for a table's cells, with the decimal mark that its numeric columns agree on."""
        proven = set()
        for _, column in frame.items():
            column = missing.blanked(column, dialect.missing)
            if typed_numbers(column) is None:
                text = sample(text_of(column))
                text = text.filter(is_present(text))
                if numbers.fits(text).sum() >= (1 - _TYPOS) * len(text):
                    proven.add(numbers.DecimalEvidence.of(text).proven)
        proven.discard(None)
        return cls(where, dialect, proven.pop() if len(proven) == 1 else None, delimiter, notes or Notes())

    def read(
        self, column: pd.Series, known: Column | None = None, is_target: bool = False
    ) -> tuple[Column, Any]:
        """Return how a column is read, and its values: text for labels, or else float64 with NaN for a gap."""
        column = missing.blanked(column, self.dialect.missing)
        plain = self._rewritten(column, known, self.notes)
        how, values = self._read(plain.column, plain.known, is_target)
        if how.kind == "label" and plain.column is not column:
            values = pd.array(text_of(column), TEXT)
        elif how.kind == "number" and (plain.measure or plain.dash_is_zero):
            how = replace(how, measure=plain.measure, dash_is_zero=plain.dash_is_zero)
        self.decided[column.name] = how
        if how.kind == "number":
            values = missing.blanked_numbers(values, self.dialect.missing)
        return how, values

    def _rewritten(self, column: pd.Series, known: Column | None, notes: Notes) -> Rewritten:
        """Return the column without units, accounting zeros and Excel's serials, in the formats that read them."""
        if self.format < 4:
            return Rewritten(column, known)
        is_predicting = self.strict or self.trained is not None
        rewriter = ColumnRewriter(
            self.where, self.dialect, notes, is_predicting, self.targets, self.accounting_columns
        )
        return rewriter.rewrite(column, known)

    def _read(self, column: pd.Series, known: Column | None, is_target: bool) -> tuple[Column, Any]:
        """Read a column as the `known` kind or else the kind that it looks like, falling back to text if a
        guess fails.
        """
        if known and known.kind == "label":
            return known, pd.array(text_of(column), TEXT)
        typed = typed_numbers(column)
        if typed is not None and (known is None or known.kind in ("number", "empty")):
            kind: Kind = "empty" if np.isnan(typed).all() else "number"
            return known or Column(kind), self._refuse_too_large(column, typed)
        whole = text_of(column)
        # A plain number is no gap, so the usual column need not be searched for them.
        if (
            known is None
            and len(whole)
            and is_present(few := sample(whole)).all()
            and numbers.fits(few).all()
        ):
            with contextlib.suppress(pa.ArrowInvalid):
                plain = pc.cast(whole, pa.float64()).to_numpy()
                mark = self.dialect.decimal or self._decimal_mark(column, whole, None)
                if mark != "," and not matches(few, _PADDED).any():
                    return Column("number", mark), self._refuse_too_large(column, plain)
        present = is_present(whole)
        text = whole if present.all() else whole.filter(present)
        if not len(text):
            return known or Column("empty"), np.full(len(whole), np.nan)
        how = known or Column(self._kind_of_text(sample(text)))
        if how.kind == "label":
            few = sample(text)
            figures = matches(few, r"[-+$€£¥]?\d.*")
            if figures.mean() > 0.5:
                cell = few[int(figures.argmax())].as_py()
                self.notes.warn(
                    f"Reading {column.name} as text, since {cell[:40]!r} is not plainly a number or a date."
                )
            return how, pd.array(whole, TEXT)
        readers: dict[str, Callable[..., tuple[Column, np.ndarray]]] = {
            "date": self._read_dates,
            "clock": self._read_clock_times,
        }
        try:
            how, values = readers.get(how.kind, self._read_numbers)(column, text, how, known is None)
        except _NotPlain as reason:
            if is_target and self.format > 2:  # As text, it would turn a regression into a classification.
                self._refuse_measures_as_classes(column, text)
            advice = reason.advice and f" If it holds numbers, set {reason.advice}."
            self.notes.warn(f"Reading {column.name} as text, since {reason}.{advice}")
            return Column("label"), pd.array(whole, TEXT)
        if len(values) < len(whole):
            values = np.where(present, values[np.cumsum(present) - 1], np.nan)
        return how, self._refuse_too_large(column, values)

    def kind(self, column: pd.Series) -> Kind:
        """Return what a sample of the column looks like: numbers, dates, times of day, labels or nothing."""
        column = missing.blanked(column, self.dialect.missing)
        # `read` tells the user what the rewriting finds, and refuses a target that mixes its units.
        try:
            plain = self._rewritten(column, None, Notes(quiet=True))
        except BadInput:
            return "number"
        column = plain.column
        if plain.known:
            return plain.known.kind
        if typed_numbers(column) is not None:
            return "number"
        text = text_of(column)
        if len(text) and is_present(few := sample(text)).all():
            return self._kind_of_text(few)
        present = is_present(text)
        if not present.any():
            return "empty"
        return self._kind_of_text(sample(text if present.all() else text.filter(present)))

    def _kind_of_text(self, text: pa.Array) -> Kind:
        """Return whether most of these cells are numbers, dates or times of day, or else "label".

        A quarter of the cells is enough: if the rest do not fit, the user is told why the column is text.
        """
        layout = self.dialect.date_format
        is_number = numbers.fits(self._without_suffixes(text, True)[0])
        if is_number.all():
            return "number"
        if self.format > 2 and not layout:
            if dates.are_dotted_times(text):
                return "clock"
            text = dates.with_colons(text, after_a_date=True)
        is_date = ~np.isnan(dates.DateParts.of(text).numbers[2])
        is_clock = ~np.isnan(dates.clock_times(text))
        if layout:
            is_date |= ~np.isnan(dates.formatted_dates(text, layout)) & ~is_number
        shares: dict[Kind, float] = {
            "date": is_date.mean(),
            "number": is_number.mean(),
            "clock": is_clock.mean(),
        }
        kind = max(shares, key=shares.__getitem__)
        return kind if shares[kind] > 0.25 else "label"

    def _without_suffixes(self, text: pa.Array, guessed: bool) -> tuple[pa.Array, np.ndarray | float]:
        """Strip suffixes such as K and M and return each cell's factor, in the formats that read them."""
        return numbers.without_suffixes(text, guessed) if self.format > 2 else (text, 1.0)

    def _row(self, column: pd.Series, cell: str) -> Any:
        """Return the number of the first row that holds `cell`, which may have lost its suffix."""
        text = text_of(column)
        found = flags(pc.equal(text, cell))
        return column.index[(found if found.any() else flags(pc.starts_with(text, cell))).argmax()]

    def _place(self, column: pd.Series, cell: str) -> str:
        """Return where a cell lies, for a message: its row, its column and its text."""
        return f"row {self._row(column, cell)}, column {column.name}: {cell[:60]!r}"

    def refuse(
        self, column: pd.Series, cell: str, problem: str, error: type[BadInput] = BadInput
    ) -> NoReturn:
        """Raise an error that names the file, the row, the column and the cell, followed by `problem`."""
        raise error(f"{self.where}, {self._place(column, cell)} {problem}")

    def _refuse_measures_as_classes(self, column: pd.Series, text: pa.Array) -> None:
        """Raise BadInput if a target has many different numbers and a few other cells, which as text would
        all be classes.
        """
        cells = pc.unique(text)
        is_number = numbers.fits(cells)
        if is_number.sum() > max(_FEWEST_MEASURES, 2 * (~is_number).sum()) and not is_number.all():
            self._refuse_odd_cells(column, text, ~numbers.fits(text), "number", False, may_be_labels=True)

    def _refuse_too_large(self, column: pd.Series, values: np.ndarray) -> np.ndarray:
        """Return the values unchanged, or raise BadInput for one that does not fit float32."""
        if (too_big := (values > _LARGEST) | (values < -_LARGEST)).any():
            cell = text_of(column)[int(too_big.argmax())].as_py()
            self.refuse(column, cell, "is too large to train on. Correct or empty the cell.")
        return values

    def _refuse_odd_cells(
        self,
        column: pd.Series,
        text: pa.Array,
        odd: np.ndarray,
        kind: str,
        guessed: bool,
        more: str = "",
        may_be_labels: bool = False,
    ) -> None:
        """Raise an error for the first `odd` cell, if there is one, with advice on how to fix it.

        If the column's kind was only guessed and many cells are odd, the error is _NotPlain, so it is read as
        text.
        """
        if not odd.any():
            return
        cell = text[int(odd.argmax())].as_py()
        marks = pc.unique(text.filter(odd))[: missing.MOST_MARKS + 1]
        may_be_marks = kind == "number" and self.format > 2 and len(marks) <= missing.MOST_MARKS
        # A cell such as <5, 3+ or "free" has a value, which following our advice would throw away.
        may_be_marks = may_be_marks and bool(missing.look_like_marks(marks).all())
        as_missing = ""
        if may_be_marks:
            as_missing = self.notes.advise("missing", missing.advice(self.dialect, marks.to_pylist()))
        if guessed and (odd.sum() > max(1, _TYPOS * len(text)) or odd.mean() >= 0.5):
            raise _NotPlain(
                f"{cell[:40]!r} in row {self._row(column, cell)} is not {_NOUNS[kind]}", as_missing
            )
        has_a_value = kind == "number" and not missing.look_like_marks(marks[:1]).all()
        fix = "Write its value as a plain number" if has_a_value else "Correct or empty the cell"
        problem = f"is not {_NOUNS[kind]}{more}. {fix}"
        if as_missing:
            problem += f", or if it marks a missing value set {as_missing}"
        if may_be_labels:
            problem += ". If the column holds classes, set data.task=classification"
        elif guessed and "categorical" in self.notes.keys:
            problem += f". If the column holds labels, set {setting('categorical', [column.name])}"
        if as_missing:
            place = self._place(column, cell)
            raise missing.Marked(f"{self.where}, {place} {problem}.", place, marks.to_pylist())
        self.refuse(column, cell, f"{problem}.")

    def _read_numbers(
        self, column: pd.Series, text: pa.Array, how: Column, guessed: bool
    ) -> tuple[Column, np.ndarray]:
        """Parse a column's text as numbers, and return its decimal mark and unit with the values."""
        is_flag = f"{_YES}|{_NO}"
        if self.format > 2 and matches(text[:1], is_flag).all() and matches(text, is_flag).all():
            return how, matches(text, _YES).astype(np.float64)
        written = text
        (text, factors) = self._without_suffixes(text, guessed)
        if guessed and not numbers.fits(few := sample(text)).all():
            # Before the decimal mark is asked for, which a column of codes does not have.
            odd = ~numbers.fits(text) & ~matches(text, "[-+]?inf(?:inity)?")
            self._refuse_odd_cells(column, written, odd, "number", guessed)
        if guessed and (padded := matches(few, _PADDED)).any():
            raise _NotPlain(
                f"{few.filter(padded)[0].as_py()!r} begins with a zero, as a code does",
                self.notes.advise("numeric", setting("numeric", [column.name])),
            )
        mark = self.dialect.decimal or self._decimal_mark(column, text, how.decimal)
        values, units = numbers.parse(text, mark or ".")
        more = f" with the decimal mark {mark!r}" if mark else ""
        self._refuse_odd_cells(column, written, np.isnan(values), "number", guessed, more)
        if how.unit == "%" and not units:
            self.notes.warn(
                f"{column.name} had percent signs in training and has none here, so 0.12 stands for 12%."
            )
        units = sorted({*units, *filter(None, [how.unit])})
        if len(units) > 1:
            if guessed:
                raise _NotPlain(f"it mixes {' and '.join(units)}")
            raise BadInput(
                f"{self.where}, column {column.name}: amounts in {' and '.join(units)} cannot be compared. "
                f"Convert them to {how.unit or units[0]}."
            )
        return Column("number", mark, units[0] if units else None), values * factors

    def _decimal_mark(self, column: pd.Series, text: pa.Array, trained: str | None) -> str | None:
        """Choose a column's decimal mark from its cells, the table and training.

        Raise Ambiguous if a cell could be read both ways.
        """
        if trained and self.strict:
            return trained
        marks = numbers.DecimalEvidence.of(sample(text))
        marks = marks if marks.proven else numbers.DecimalEvidence.of(text)
        if trained and self.trained and (self.delimiter == self.trained.delimiter or marks.proven):
            other = self.decimal if self.decimal != self.trained.decimal else None
            shown = None if marks.points and marks.commas else marks.proven or other
            if shown and shown != trained and (marks.proven or marks.doubtful):
                self.notes.warn(
                    f"{self.where} has the decimal mark {shown!r}, where training had {trained!r}."
                )
            return shown or trained
        if marks.proven or self.decimal or not marks.doubtful:
            return marks.proven or self.decimal or trained
        # Semicolons hint at a country where a point may mark thousands.
        if "," in marks.doubtful or self.delimiter == ";" or trained == ",":
            advice = self.notes.advise("decimal", "Set data.decimal=. or data.decimal=, to say which.")
            self.refuse(
                column,
                marks.doubtful,
                f"may have decimals or thousands. {advice or 'Pass a number.'}",
                Ambiguous,
            )
        if self.delimiter not in (",", ""):
            self.notes.warn(
                f"In {column.name}, reading the point of {marks.doubtful} as a decimal mark. "
                "If it marks thousands, set data.decimal=, instead."
            )
        return "."

    def _read_clock_times(
        self, column: pd.Series, text: pa.Array, how: Column, guessed: bool
    ) -> tuple[Column, np.ndarray]:
        """Parse a column's times of day as seconds since midnight, and refuse a cell that is none."""
        cells, places = distinct(text)
        values = dates.clock_times(dates.with_colons(cells, False) if self.format > 2 else cells)[places]
        self._refuse_odd_cells(column, text, np.isnan(values), "clock", guessed)
        return how, values

    def _read_dates(
        self, column: pd.Series, text: pa.Array, how: Column, guessed: bool
    ) -> tuple[Column, np.ndarray]:
        """Parse a column's dates as seconds since 1970, and return how they were read.

        A time with no zone is taken as it stands.
        """
        values = dates.iso_dates(text)
        undated = np.zeros(len(text), bool)
        if values is None:
            cells, places = distinct(text)
            cut = dates.DateParts.of(dates.with_colons(cells, True) if self.format > 2 else cells)
            is_settled = how.date_order and not (cut.marks == {"."} and how.date_mark != ".")
            orders = [how.date_order] if how.date_order and is_settled else cut.orders()
            last_year = how.last_year or cut.last_year(orders[0])
            found = cut.seconds(orders[0], last_year)
            if layout := self.dialect.date_format:
                told = dates.formatted_dates(cells, layout)
                found = np.where(np.isnan(told) & ~cut.is_open, found, told)
            values = found[places]
            undated = (~np.isnan(dates.clock_times(cells)) | matches(cells, "0000-00-00.*"))[places]
            more = f" with the {_ORDERS[how.date_order][0]} first, as in training" if how.date_order else ""
            more += self.notes.advise("date_format", " (data.date_format names another layout)")
            self._refuse_odd_cells(column, text, np.isnan(values) & ~undated, "date", guessed, more)
            if not layout:
                self._refuse_ambiguous_order(column, cells, cut, orders)
                if last_year and not how.last_year:
                    self.notes.warn(
                        f"In {column.name}, reading years of two digits as {last_year - 99} to {last_year}. "
                        "Write them in full if that is wrong."
                    )
                if cut.marks and len(orders) == 1:
                    how = replace(how, date_order=orders[0], date_mark=min(cut.marks))
                how = replace(how, last_year=last_year)
        if (undated := undated | dates.is_placeholder(values)).any():
            cell = text[int(undated.argmax())].as_py()
            self.notes.warn(
                f"In {column.name}, {cell[:40]!r} in row {self._row(column, cell)} names no real day, "
                f"so it counts as missing. Cells like it: {undated.sum():,}."
            )
        return how, np.where(undated, np.nan, values)

    def _refuse_ambiguous_order(
        self, column: pd.Series, cells: pa.Array, cut: dates.DateParts, orders: list[str]
    ) -> None:
        """Raise Ambiguous if the dates fit several orders of day, month and year that give different days."""
        for other in orders[1:]:
            if (differs := np.abs(cut.seconds(orders[0]) - cut.seconds(other)) > 0).any():
                cell = cells[int(differs.argmax())].as_py()
                mark = min(cut.marks)
                layout = _ORDERS[orders[0]][1].replace("/", mark)
                layout = layout.replace("Y", "y") if cut.is_short.any() else layout
                advice = self.notes.advise("date_format", f"Set data.date_format={layout}, say.")
                self.refuse(
                    column,
                    cell,
                    f"may begin with the {_ORDERS[orders[0]][0]} or the {_ORDERS[other][0]}. "
                    f"{advice or 'Write it as 2024-03-15.'}",
                    Ambiguous,
                )
