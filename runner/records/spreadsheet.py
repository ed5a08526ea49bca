"""Text that stays text when a spreadsheet opens our CSV files."""

from __future__ import annotations

import re

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_text_cell(cell: str) -> str:
    """Put an apostrophe before a cell that starts like a formula, which a spreadsheet would otherwise run."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
