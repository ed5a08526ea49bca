"""Numbers that are written with a unit, such as `1920 CC` or `kr 12,50`, and the dash that accounts write for zero.

The cells are rewritten as `numbers.py` reads them, and the units are counted, so that the caller can insist on one.
Any short word after a number may be a unit. Before a number only a currency may, since `Room 12` is a name.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import numbers
from .text_cells import distinct, flags, is_present, matches, parts

_CODES = (
    "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP GHS HKD HUF IDR ILS INR ISK JPY KES KRW KWD "
    "LKR MAD MXN MYR NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR"
)
CURRENCY = (
    rf"(?-i:[A-Z]{{0,3}}\p{{Sc}}|{_CODES.replace(' ', '|')}|(?:[kK]r|Rs|Rp|S?Fr|руб|лв)\.?"  # noqa: RUF001
    r"|RM|KSh|S/\.?|zł|Kč|Ft|lei|TL|грн|元|円|원)"
)
_GAP = r"[ \x{a0}\x{202f}\x{2009}]*"
_DASH = r"[-\x{2013}\x{2014}\x{2212}]"
# Excel pads the dash to the width of the decimals, which some programs write as question marks.
ZERO = rf"(?:(?:{CURRENCY}|R){_GAP}{_DASH}\?*|{_DASH}\?*{_GAP}{CURRENCY})"
_UNIT = r"""[\pL°℃℉‰/][\pL°/·.²³()% -]*?(?:\^?-?[123]|/100 ?\pL+)?|['"\x{2032}\x{2033}]"""
_NO_UNIT = (
    r"st|nd|rd|th|[ap]\.?m\.?|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sept?(?:ember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?|(?:or|and) .*|.{21,}"
)
_SIGN = r"[-+(\x{2212}]?"
_DIGITS = r"(?:[\d.,' \x{a0}\x{202f}\x{2019}]*\d)(?:e[-+]?\d+)?"
_UNIT_AFTER = rf"(?P<sign>{_SIGN})(?P<number>[$€£¥₹]?{_DIGITS}\)?){_GAP}(?P<unit>{CURRENCY}|{_UNIT})"
# R is the rand only before an amount with a space or decimals. R12 is a code.
_UNIT_BEFORE = rf"(?P<sign>{_SIGN})(?P<unit>{CURRENCY}|(?-i:R) ){_GAP}(?P<number>{_SIGN}{_DIGITS}\)?)"
_MAY_HAVE_A_UNIT = re.compile(
    r"\d\s*(?:[^\d\s.,:/e-]|[e/][^\d+-])"  # 12 kg
    r"|^[-+(]?[^\d\s.,+(-]{1,3}[./]*\s*[-\u2013\u2014\u2212(\d]"  # kr 12 and $-
    r"|^\W[\s?]*[^\d\s.]"  # - €
)
_CASE_MATTERS = re.compile(r"[mM](W|Wh|V|Pa|J|Hz|Ω)?|[kKMGT]?[bB](ps|/s)?")


@dataclass(frozen=True)
class Quantities:
    """The different cells of a column, each cut into its number and its unit."""

    cells: pa.Array
    numbers: pa.Array
    """Each cell without its unit. One that has no unit stays as it is."""
    units: pa.Array
    """Null for a cell with no unit, or with only a sign that `numbers.py` reads by itself, such as `$` or `%`."""
    places: np.ndarray
    """Each row's place among the cells."""

    @classmethod
    def of(cls, text: pa.Array) -> Quantities:
        """Cut each different cell into a number and a unit, with an accounting zero written as 0."""
        cells, places = distinct(text)
        as_zero = pc.replace_substring_regex(cells, rf"{_GAP}{_DASH}\?*", " 0")
        cells = pc.if_else(matches(cells, ZERO), pc.utf8_trim(as_zero, " "), cells)
        undecided = pc.if_else(numbers.fits(cells), None, cells)
        before = parts(undecided, _UNIT_BEFORE)
        after = parts(undecided, _UNIT_AFTER)
        sign, number, unit = (pc.coalesce(before[name], after[name]) for name in ("sign", "number", "unit"))
        number = pc.binary_join_element_wise(sign, number, "")
        has_unit = numbers.fits(number) & ~matches(unit, _NO_UNIT)
        unit = pc.if_else(has_unit, pc.utf8_trim(unit, " "), None)
        return cls(cells, pc.if_else(has_unit, number, cells), unit, places)

    @property
    def names(self) -> list[str]:
        """Return the units in the order in which they appear, with one spelling for each."""
        spellings: dict[str, str] = {}
        for unit in self.units.drop_null().unique().to_pylist():
            spellings.setdefault(folded(unit), unit)
        return list(spellings.values())

    @property
    def bare(self) -> pa.Array:
        """Return the cells that are numbers with none of these units, except for zero, which needs none."""
        is_bare = flags(self.units.is_null()) & numbers.fits(self.cells)
        return self.cells.filter(is_bare & ~matches(self.cells, r"[0.,]+"))

    def with_units(self) -> pa.Array:
        """Return the column with its units, and with only its accounting zeros rewritten."""
        return self.cells.take(self.places)

    def without(self, unit: str) -> pa.Array:
        """Return the column without its one unit. A cell such as `null bhp`, or the unit alone, becomes empty."""
        rest = pc.utf8_trim(pc.replace_substring(self.numbers, unit, ""), " ")
        return pc.if_else(is_present(rest), self.numbers, "").take(self.places)


def are_likely(sample: pa.Array) -> bool:
    """Return whether most of these cells are numbers, and some have a unit or a currency."""
    cells = pc.unique(sample).to_pylist()
    # Arrow compiles its pattern at each call, which a column of plain numbers, dates or words should not pay for.
    if not any(map(_MAY_HAVE_A_UNIT.search, cells)):
        return False
    sample = sample.filter(is_present(sample))
    if not len(sample):
        return False
    found = Quantities.of(sample)
    return bool(numbers.fits(found.numbers)[found.places].mean() > 0.5)


def folded(unit: str) -> str:
    """Return a form of a unit that is the same for `Kg`, `kg.` and `kgs`, and differs between `mW` and `MW`."""
    if _CASE_MATTERS.fullmatch(unit):
        return unit
    word = re.sub(r"[ .]", "", unit).casefold()
    return word.removesuffix("s") if len(word) > 2 and word.isalpha() else word


def is_multiplier(found: Quantities, text: pa.Array, guessed: bool) -> bool:
    """Return whether the units only abbreviate thousands or millions, as in `18.6M`. `293.1 K` is in kelvin."""
    if not set(found.names) <= set(numbers.FACTORS):
        return False
    if found.names == ["K"] and not len(found.bare) and matches(text, r"[\d.,]+ K").any():
        return False
    is_read_as_one = isinstance(numbers.without_suffixes(found.cells, guessed)[1], np.ndarray)
    return is_read_as_one or len(found.names) > 1 or len(found.bare) > 0


def dash_means_zero(text: pa.Array) -> bool:
    """Return whether a column is written as accounts are: its negatives are in brackets, and it never writes a zero."""
    return bool(
        matches(text, r"[^\d]*\([^)]*\d\).*").any() and not matches(text, r"[^\d]*0[0.,]*[^\d]*").any()
    )


def is_dash(text: pa.Array) -> np.ndarray:
    """Return which cells hold only a dash."""
    return matches(text, _DASH)
