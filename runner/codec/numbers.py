"""The ways in which a number is plainly written."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .text_cells import distinct, flags, floats, matches, parts

_SPACE = "[ \u00a0\u202f\u2009]"
_MINUS = "[-\u2212\u2013]"
_CODES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "CHF": "CHF", "R$": "R$"}
_CURRENCY = "|".join(["[$€£¥₹]", *map(re.escape, _CODES)])


def _pattern(mark: str) -> str:
    """Return the regular expression for a number with this decimal mark, with any sign, grouping, currency or percent."""
    point = re.escape(mark)
    usual = r"(?:,\d{2,3})*,\d{3}" if mark == "." else r"(?:\.\d{3})+"
    grouped = rf"[1-9]\d{{0,2}}(?:{usual}|(?:(?:{_SPACE}|['’])\d{{3}})+)(?:{point}\d*)?"  # noqa: RUF001
    plain = rf"(?:\d+{point}?\d*|{point}\d+)(?:e[+-]?\d+)?"
    return (
        rf'(?:=")?[-+(\x{{2212}}\x{{2013}}]?(?:(?P<before>{_CURRENCY}){_SPACE}*(?:{_MINUS}|\()?)?'
        rf'(?P<digits>{grouped}|{plain})\)?-?(?:{_SPACE}*(?P<after>{_CURRENCY}|%))?\)?"?'
    )


_PATTERNS = {mark: _pattern(mark) for mark in ".,"}
# The grade 2-, the item 1) and 11 inches. An account's 1.234,50- has decimals.
_LOOKALIKES = r'[^.,]*-|[^(]*\).*|.*\([^)]*|[^=].*"'


FACTORS = {"K": 1e3, "k": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
_ABBREVIATED = rf"(?P<number>[^a-z]*\d){_SPACE}?(?P<suffix>(?-i:{'|'.join(FACTORS)}))"


def without_suffixes(text: pa.Array, only_if_plain: bool) -> tuple[pa.Array, np.ndarray | float]:
    """Strip suffixes, so that `18.64M` becomes `18.64`, and return the text with each cell's factor.

    With `only_if_plain`, cells such as the seat `12B` are left alone.
    """
    chunks = getattr(text, "chunks", [text])
    if all(np.frombuffer(chunk.buffers()[2] or b"", np.uint8).max(initial=0) < ord("A") for chunk in chunks):
        return text, 1.0
    found = parts(text, _ABBREVIATED)
    factors = np.array([*FACTORS.values(), 1.0])[
        pc.index_in(found["suffix"], pa.array(FACTORS)).fill_null(len(FACTORS)).to_numpy()
    ]
    is_plain = matches(found["number"], r".*[.,$€£¥₹].*").any() or {1e3, 1e6} <= set(np.unique(factors))
    return (pc.coalesce(found["number"], text), factors) if is_plain or not only_if_plain else (text, 1.0)


def fits(text: pa.Array, mark: str | None = None) -> np.ndarray:
    """Return which cells are numbers under this decimal mark or, with None, under either."""
    found = matches(text, _PATTERNS[mark or "."])
    if mark is None and not found.all():
        found |= matches(text, _PATTERNS[","])
    return found & ~matches(text, _LOOKALIKES)


@dataclass(frozen=True)
class DecimalEvidence:
    """What some cells show of their decimal mark."""

    points: int
    commas: int
    doubtful: str | None
    """A cell such as 1.234, which is another number under each mark."""

    @classmethod
    def of(cls, text: pa.Array) -> DecimalEvidence:
        """Count the cells that are numbers only with a decimal point or only with a decimal comma, and find
        one that fits both.
        """
        marked = text.filter(pc.or_(pc.match_substring(text, "."), pc.match_substring(text, ",")))
        point = fits(marked, ".")
        comma = fits(marked, ",")
        both = marked.filter(point & comma)
        return cls(
            int((point & ~comma).sum()), int((comma & ~point).sum()), both[0].as_py() if len(both) else None
        )

    @property
    def proven(self) -> str | None:
        """Return the decimal mark that more cells prove, or None if no cell proves either."""
        if not (self.points or self.commas):
            return None
        return "." if self.points >= self.commas else ","


def parse(text: pa.Array, mark: str) -> tuple[np.ndarray, list[str]]:
    """Parse cells as numbers, with NaN for what is none, and return them with the currency and percent signs
    that they had.
    """
    if mark == "." or not flags(pc.match_substring(text, ".")).any():
        with contextlib.suppress(pa.ArrowInvalid):
            return floats(text if mark == "." else pc.replace_substring(text, ",", ".")), []
    cells, places = distinct(text)
    cells = pc.if_else(matches(cells, _LOOKALIKES), None, cells)
    found = parts(cells, _PATTERNS[mark])
    digits = pc.replace_substring_regex(found["digits"], rf"[^-+\deE{mark}]", "")
    values = floats(pc.replace_substring(digits, ",", "."))
    values = np.where(matches(cells, rf"[^\d]*(?:{_MINUS}|\().*|.*\d-[^\d]*"), -values, values)
    values = np.where(flags(pc.equal(found["after"], "%")), values / 100, values)
    signs = {
        sign.upper() for side in ("before", "after") for sign in found[side].unique().to_pylist() if sign
    }
    return values[places], sorted({_CODES.get(sign, sign) for sign in signs})
