"""How format 1 read cells. Its runs resume and predict by these rules, so they never change."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from .description import Kind
from .messages import BadInput
from .reading import Column, Dialect
from .text_cells import MISSING_NUMBER, TEXT, as_text, text_of

DECORATION = re.compile(r"[$€£¥₹\s'\u2019]|^=|\"|\b(?:USD|EUR|GBP|CHF)\b")
GROUPED = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?|\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\d+,?\d*|,\d+)([eE][+-]?\d+)?"),
}
DATE = re.compile(
    r"(\d{4}[-/.]\d\d?([-/.]\d\d?|(?<=-\d\d))|\d\d?([-/.])\d\d?\3(\d\d|\d{4})"
    r"|(\w+day, )?(\d\d?(st|nd|rd|th)?[- ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[- ]"
    r"(\d\d?(st|nd|rd|th)?,? )?(\d\d|\d{4}))([T, ].*)?",
    re.IGNORECASE,
)
DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2\d")


def _bare(cell: str) -> str:
    """Strip a number's currency, spaces and percent sign, and write brackets or a trailing minus as a leading minus."""
    text = DECORATION.sub("", cell).replace("\u2212", "-").replace("\u2013", "-").removesuffix("%")
    if text.startswith("(") and text.endswith(")"):
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def _marks(cell: str) -> set[str]:
    """Return the decimal marks under which the cell is a number."""
    text = _bare(cell)
    return {mark for mark, pattern in GROUPED.items() if pattern.fullmatch(text)}


def _proven_mark(cells: list[str]) -> set[str]:
    """Return each decimal mark that some cell proves, by being a number under that mark alone."""
    found = (_marks(cell) for cell in cells if "," in cell or "." in cell)
    return {marks.pop() for marks in found if len(marks) == 1}


@dataclass(frozen=True)
class Format1Cells:
    """Reads the columns of one table by the rules of format 1.

    `decimal` is the mark that the table as a whole points to.
    """

    where: str
    dialect: Dialect
    decimal: str | None

    @classmethod
    def of(cls, frame: pd.DataFrame, where: str, dialect: Dialect, delimiter: str = "") -> Format1Cells:
        """Return a reader for a table's cells, with the decimal mark that its first rows prove."""
        proven = _proven_mark([cell for cell in frame.head(500).to_numpy().ravel() if isinstance(cell, str)])
        if len(proven) == 1:
            return cls(where, dialect, proven.pop())
        return cls(where, dialect, "" if delimiter == ";" else None)

    def refuse(self, column: pd.Series, cell: str, problem: str) -> NoReturn:
        """Raise a BadInput that names the file, the row, the column and the cell, followed by `problem`."""
        row = column.index[(column == cell).to_numpy().argmax()]
        raise BadInput(f"{self.where}, row {row}, column {column.name}: {cell[:60]!r} {problem}")

    def read(self, column: pd.Series, known: Column | None = None) -> tuple[Column, Any]:
        """Return how a column is read, and its values: text for labels, or else float64 with NaN for a gap."""
        how = known or Column(self.kind(column))
        if how.kind == "label":
            return how, pd.array(text_of(column), TEXT)
        return how, self.dates(column) if how.kind == "date" else self.numbers(column)

    def kind(self, column: pd.Series) -> Kind:
        """Return `number`, `date`, `label` or `empty`, by the majority of the cells.

        A stray cell is then refused by name.
        """
        if _is_numeric(column):
            return "number" if column.notna().any() else "empty"
        text = as_text(column)
        present = text[~text.isin([cell for cell in text.unique() if cell.lower() in MISSING_NUMBER])]
        if present.empty:
            return "empty"
        sample = present.iloc[:: max(1, len(present) // 500)].tolist()
        if sum(bool(DATE.fullmatch(cell)) for cell in sample) > len(sample) / 2:
            return "date"
        return "number" if sum(bool(_marks(cell)) for cell in sample) > len(sample) / 2 else "label"

    def numbers(self, column: pd.Series) -> np.ndarray:
        """Read a column as float64, with NaN for what is missing, and refuse a value that is too large for float32."""
        if _is_numeric(column):
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            column = as_text(column)
            codes, distinct = pd.factorize(column.to_numpy(object))
            values = self._parse(column, distinct.tolist())[codes]
        if (too_big := np.abs(values) > np.finfo(np.float32).max).any():
            text = as_text(column)
            self.refuse(
                text, text.iloc[too_big.argmax()], "is too large to train on. Correct or empty the cell."
            )
        return values

    def _parse(self, column: pd.Series, cells: list[str]) -> np.ndarray:
        """Parse cells as numbers, with NaN for what is missing, and refuse one that is no number."""
        present = [cell for cell in cells if cell.lower() not in MISSING_NUMBER]
        values = np.full(len(cells), np.nan)
        known = np.array([cell.lower() not in MISSING_NUMBER for cell in cells], bool)
        if (self.dialect.decimal or self.decimal) in (".", None) and "_" not in "".join(present):
            try:
                values[known] = [float(cell) for cell in present]
                return values
            except ValueError:
                pass
        mark = self.dialect.decimal or self._decimal_mark(column, present)
        parsed = []
        for cell in present:
            text = _bare(cell)
            if not GROUPED[mark].fullmatch(text):
                self.refuse(
                    column,
                    cell,
                    f"is not a number like the rest of its column, whose decimal mark is {mark!r}. Correct or empty "
                    "the cell.",
                )
            text = text.replace("," if mark == "." else ".", "").replace(",", ".")
            percent = "%" in cell and "e" not in text.lower()
            parsed.append(float(f"{text}e-2" if percent else text))
        values[known] = parsed
        return values

    def _decimal_mark(self, column: pd.Series, cells: list[str]) -> str:
        """Choose a column's decimal mark from its cells or the table, and refuse a cell that could be read both ways."""
        proven = _proven_mark(cells)
        if len(proven) == 2:
            return max(".,", key=lambda mark: sum(mark in _marks(cell) for cell in cells))
        if proven or self.decimal:
            return proven.pop() if proven else str(self.decimal)
        # Semicolons hint at a country where a point may mark thousands.
        doubtful = ",." if self.decimal == "" else ","
        for cell in cells:
            if any(mark in cell for mark in doubtful) and _marks(cell):
                self.refuse(
                    column,
                    cell,
                    """may have decimals or thousands. Set data.decimal=. or "data.decimal=','".""",
                )
        return "."

    def dates(self, column: pd.Series) -> np.ndarray:
        """Read a column of dates as seconds since 1970, with NaN for what is missing.

        A time with no zone is taken as it stands.
        """
        column = as_text(column)
        codes, distinct = pd.factorize(column.to_numpy(object))
        cells = pd.Series(
            [None if cell.lower() in MISSING_NUMBER else cell for cell in distinct], dtype=object
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
            if (parsed.isna() & cells.notna()).any():
                layout = self.dialect.date_format
                day_first = not layout and self._day_first(column, cells.dropna().tolist())
                rest = cells.where(parsed.isna())
                try:
                    others = pd.to_datetime(
                        rest, format=layout or "mixed", dayfirst=day_first, errors="coerce", utc=True
                    )
                except ValueError as error:
                    raise BadInput(f"data.date_format cannot be used: {error}") from None
                parsed = parsed.where(parsed.notna(), others)
        if (unread := parsed.isna() & cells.notna()).any():
            self.refuse(column, cells[unread].iloc[0], "is not a date. Correct it, or set data.date_format.")
        return (parsed - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(np.float64)[codes]

    def _day_first(self, column: pd.Series, cells: list[str]) -> bool:
        """Return whether the dates put the day before the month, and refuse them if that cannot be told."""
        found = [match for match in map(DAY_AND_MONTH.match, cells) if match]
        day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
        month_first = any(int(match[3]) > 12 for match in found)
        open_cells = [match.string for match in found if int(match[1]) != int(match[3])]
        if day_first == month_first and open_cells:
            self.refuse(
                column,
                open_cells[0],
                "may begin with the day or the month. Set data.date_format=%d/%m/%Y, say.",
            )
        return day_first


def _is_numeric(column: pd.Series) -> bool:
    """Return whether a column has a numeric dtype other than bool."""
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)
