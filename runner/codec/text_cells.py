"""Columns as Arrow text, which is matched and counted without a Python object for each cell."""

from __future__ import annotations

import itertools
import re
import unicodedata
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pd.ArrowDtype(pa.string())
MISSING = {"", "nan", "n/a", "#n/a", "null", "<na>", "nat", "\\n", "?"}
# These can also be labels in their own right: North America, no garage.
MISSING_NUMBER = MISSING | {"na", "none", "-", "--", "\u2013", "\u2014", ".", "n.a."}
_MISSING_SPELLINGS = pa.array(
    {
        "".join(each)
        for word in MISSING_NUMBER
        for each in itertools.product(*zip(word, word.upper(), strict=True))
    },
    pa.string(),
)
_SAMPLE = 500
_SAMPLED_CHUNKS = 10


def clean(text: str) -> str:
    """Strip whitespace and invisible marks from the ends of a text, and normalise its Unicode."""
    return (
        text.strip() if text.isascii() else unicodedata.normalize("NFC", text).strip().strip("\ufeff\u200b")
    )


def text_of(column: pd.Series) -> pa.Array:
    """Return cells of any type as an Arrow array of clean text, with the missing ones empty."""
    if column.dtype == TEXT:
        return pa.array(column)
    cells = zip(column.astype(object), column.isna(), strict=True)
    texts = ["" if absent else clean(str(cell)).encode(errors="replace") for cell, absent in cells]
    return pa.array(texts, pa.string())


def as_text(column: pd.Series) -> pd.Series:
    """Return cells of any type as a Series of clean Python strings, with the missing ones empty."""
    return pd.Series(text_of(column).to_pylist(), index=column.index, name=column.name, dtype=object)


def flags(array: pa.Array) -> np.ndarray:
    """Convert an Arrow array of booleans to NumPy, with False for null."""
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Return which cells match the whole pattern, ignoring case."""
    return flags(pc.match_substring_regex(text, f"(?i)^(?:{pattern})$"))


def parts(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return each named group of the pattern as a column, which is null where a cell does not match."""
    found = pc.extract_regex(text, f"(?i)^(?:{pattern})$")
    return {field.name: values for field, values in zip(found.type, found.flatten(), strict=True)}


def floats(text: pa.Array) -> np.ndarray:
    """Parse plain numbers as float64, with NaN for what is null or empty."""
    try:
        values = pc.cast(text, pa.float64())
    except pa.ArrowInvalid:
        values = pc.cast(pc.if_else(pc.equal(text, ""), None, text), pa.float64())
    return values.to_numpy(zero_copy_only=False)


def is_present(text: pa.Array) -> np.ndarray:
    """Return which cells hold something other than a usual mark for a missing value, such as "NA"."""
    return ~flags(pc.is_in(text, _MISSING_SPELLINGS))


def sample(text: pa.Array) -> pa.Array:
    """Return about 500 cells from all over a column.

    They are taken chunk by chunk, since Arrow would first copy all chunks into one.
    """
    step = max(1, len(text) // _SAMPLE)
    chunks = getattr(text, "chunks", None) or [text]
    if len(chunks) > _SAMPLED_CHUNKS:
        chunks = [chunks[place] for place in np.linspace(0, len(chunks) - 1, _SAMPLED_CHUNKS).astype(int)]
        step = max(1, sum(map(len, chunks)) // _SAMPLE)
    return pa.concat_arrays([chunk.take(np.arange(0, len(chunk), step)) for chunk in chunks])


def distinct(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the different cells of a column, and each row's place among them."""
    found = pc.dictionary_encode(text)
    found = found.combine_chunks() if isinstance(found, pa.ChunkedArray) else found
    return found.dictionary, found.indices.to_numpy()


def labels(column: pd.Series, fold: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's place among the column's distinct labels, and those labels. A missing one is empty.

    With `fold`, labels that differ only in case count as one.
    """
    cells, rows = distinct(text_of(column))
    names = [_label(cell) for cell in cells.to_pylist()]
    places, kept = pd.factorize(np.array([*map(folded, names)] if fold else names, dtype=object))
    return places.astype(np.int32)[rows], kept


def _label(cell: str) -> str:
    """Normalise a cell as a label: `1.0` becomes `1`, a spreadsheet's `TRUE` becomes `true`, and a missing value ""."""
    lower = cell.lower()
    if lower in MISSING:
        return ""
    if lower in ("true", "false"):
        return lower
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else cell.replace("\r\n", "\n")


def folded(label: str) -> str:
    """Return a form of a label that is the same for `Cat`, `cat` and `cat.`.

    In a code as short as `A` or `Co`, case tells labels apart.
    """
    word = unicodedata.normalize("NFKC", label).removesuffix(".")
    return word.casefold() if len(word) > 2 else label


def typed_numbers(column: pd.Series) -> np.ndarray | None:
    """Return a column as float64 if the source itself knows it to be numbers, as a workbook or a DataFrame
    does, or else None.
    """
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype != object:
        return None
    values = []
    for cell in column:
        if cell is None or (isinstance(cell, str) and cell.strip().lower() in MISSING_NUMBER):
            values.append(np.nan)
        elif isinstance(cell, Real | Decimal) and not isinstance(cell, bool):
            values.append(float(cell))
        else:
            return None
    return np.array(values, np.float64)
