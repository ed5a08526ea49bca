"""The ways in which a date or a time of day is plainly written. Both become seconds."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .messages import BadInput
from .text_cells import distinct, flags, floats, matches, parts

DAY = 86_400
_LAST_YEAR = 2039
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "(?P<month>" + "|".join([*_MONTHS, "sept", *(name[:3] for name in _MONTHS)]) + r")\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = r"(?:(?:T|,? +|, *| at )(?P<time>\d\d?:\d\d.*|\d\d? ?[ap]m))?"
_SETTLED = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<year>\d{4})[-/](?P<month>\d\d)",
    r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    rf"{_MONTH},?[- ](?P<year>\d{{4}})",
)
_OPEN = rf"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?{_YEAR}"
_VERSION = r"(?:\d\.\d\d?|\d\d\.\d)\.\d\d"
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?)?[ \x{202f}]?(?P<half>[ap]\.?m\.?)?"
    r" ?(?:Z|UTC|GMT)? ?(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)


def clock_times(text: pa.Array) -> np.ndarray:
    """Parse times of day as seconds since midnight in UTC, with NaN for what is no time of day."""
    found = parts(pc.if_else(matches(text, r"\d+:.*|.*m\.?"), text, None), _CLOCK)
    hour = floats(found["hour"])
    minute, second, zone_hours, zone_minutes = (
        np.nan_to_num(floats(found[name])) for name in ("minute", "second", "zone_hours", "zone_minutes")
    )
    halved = matches(found["half"], ".+")
    hour = np.where(halved & (hour <= 12), hour % 12 + 12 * matches(found["half"], "p.*"), hour)
    seconds = hour * 3600 + minute * 60 + second
    zone = np.where(matches(found["sign"], "-"), -1, 1) * (zone_hours * 3600 + zone_minutes * 60)
    return np.where(seconds <= DAY, seconds - zone, np.nan)


def with_colons(text: pa.Array, after_a_date: bool) -> pa.Array:
    """Rewrite times with dots, such as `18.00.00`, as `18:00:00`."""
    before = r"\d[T ]+" if after_a_date else "^"
    return pc.replace_substring_regex(text, rf"({before}\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")


def are_dotted_times(text: pa.Array) -> bool:
    """Return whether cells such as `18.00.00` are times of day.

    `18.03.21` could also be a date, so a fair share of them must be no date.
    """
    if matches(text, r"(?:[01]?\d|2[0-3])\.[0-5]\d\.[0-5]\d").mean() < 0.9:
        return False
    cut = DateParts.of(pc.utf8_lpad(text, 8, "0"))
    return bool(np.isnan(cut.seconds(cut.orders()[0])).mean() > 0.1)


def iso_dates(text: pa.Array) -> np.ndarray | None:
    """Return seconds since 1970 if every cell is an ISO date with no zone, which is the usual and quick case,
    or else None.
    """
    with contextlib.suppress(pa.ArrowInvalid):
        return pc.cast(pc.cast(text, pa.timestamp("us")), pa.int64()).to_numpy() / 1e6
    return None


def formatted_dates(text: pa.Array, layout: str) -> np.ndarray:
    """Parse dates by a `strptime` layout as seconds since 1970, with NaN for a cell that does not fit it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            parsed = pd.to_datetime(text.to_pylist(), format=layout, errors="coerce", utc=True)
        except ValueError as error:
            raise BadInput(f"data.date_format cannot be used: {error}") from None
    since_1970 = parsed.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
    return since_1970 / np.timedelta64(1, "s")


def is_placeholder(seconds: np.ndarray) -> np.ndarray:
    """Return which dates are placeholders: databases write 9999-12-31 or 0001-01-01 for a date that has not come."""
    return (seconds > 7000 * 365 * DAY) | (seconds < -1900 * 365 * DAY)


@dataclass(frozen=True)
class DateParts:
    """Cells cut into three numbers and a time. Where `is_open`, their order is yet to be decided."""

    numbers: np.ndarray
    """Day, month and year, or the three as they were written."""
    time: np.ndarray
    is_open: np.ndarray
    is_short: np.ndarray
    """The year has two digits."""
    marks: set[str]

    @classmethod
    def of(cls, text: pa.Array) -> DateParts:
        """Cut each cell into three numbers and a time of day, by the first layout of a date that it fits."""
        numbers = np.full((3, len(text)), np.nan)
        time = np.zeros(len(text))
        is_open = np.zeros(len(text), bool)
        is_short = np.zeros(len(text), bool)
        marks = set()
        for layout in (_OPEN, *_SETTLED):
            rows = np.flatnonzero(np.isnan(numbers[2]))
            rows = rows[matches(text.take(rows), layout + _TIME) & ~matches(text.take(rows), _VERSION)]
            if not len(rows):
                continue
            found = parts(text.take(rows), layout + _TIME)
            if layout is _OPEN:
                found |= {"day": found["first"], "month": found["second"]}
                is_open[rows] = True
                marks = set(found["mark"].unique().to_pylist())
            numbers[0, rows] = floats(found["day"]) if "day" in found else 1
            numbers[1, rows] = _months(found["month"])
            numbers[2, rows] = floats(found["year"])
            is_short[rows] = flags(pc.equal(pc.utf8_length(found["year"]), 2))
            times, places = distinct(found["time"])
            time[rows] = np.where(matches(times, ""), 0, clock_times(times))[places]
        return cls(numbers, time, is_open, is_short, marks)

    def _ordered(self, order: str) -> np.ndarray:
        """Return the days, months and years, taking the undecided cells as written in `order`, such as "DMY"."""
        return np.where(self.is_open, self.numbers[[order.index(part) for part in "DMY"]], self.numbers)

    def seconds(self, order: str, last_year: int | None = None) -> np.ndarray:
        """Return each date as seconds since 1970, with NaN for what is no date in this order."""
        day, month, year = self._ordered(order)
        last = last_year or _LAST_YEAR
        year = np.where(self.is_short, last - (last - year) % 100, year)
        months = np.nan_to_num((year - 1970) * 12 + month - 1).astype("int64").astype("datetime64[M]")
        first, following = ((months + step).astype("datetime64[D]").astype("int64") for step in (0, 1))
        valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
        return np.where(valid, (first + day - 1) * DAY + self.time, np.nan)

    def orders(self) -> list[str]:
        """Return the orders, such as "DMY", that make dates of the most cells.

        With two or more, the column does not say which it has.
        """
        unread = {order: np.isnan(self.seconds(order)).sum() for order in ("DMY", "MDY", "YMD")}
        best = [order for order, count in unread.items() if count == min(unread.values())]
        # Points are written day first, and only dashes are usual with a short year first.
        if self.marks == {"."}:
            usual = ["DMY"]
        elif "-" in self.marks:
            usual = best
        else:
            usual = ["DMY", "MDY"]
        return [order for order in best if order in usual] or best

    def last_year(self, order: str) -> int | None:
        """Return the latest year that two digits mean, or None if no year is that short.

        They mean 1940 to 2039, unless that would cut a run of years in two.
        """
        years = np.unique(self._ordered(order)[2][self.is_short]).astype(int)
        if not len(years):
            return None
        gaps = np.diff(years, append=years[0] + 100)
        if not np.isin(years, range(35, 40)).any() or not np.isin(years, range(40, 45)).any():
            return _LAST_YEAR
        end = int(years[gaps.argmax()])
        return (2000 if end < 60 else 1900) + end + int(gaps.max() - 1) // 2


def _months(text: pa.Array) -> np.ndarray:
    """Return month numbers from 1 to 12, for cells that hold either month names or numbers."""
    names = pa.array([name[:3] for name in _MONTHS], text.type)
    named = pc.index_in(pc.utf8_slice_codeunits(pc.ascii_lower(text), 0, 3), names)
    return floats(text) if named.null_count else named.to_numpy() + 1
