"""Bytes to text, for every file that a user hands us."""

from __future__ import annotations

import charset_normalizer

from macml.runner.errors import BadInput

WESTERN = "cp1252"
"""What Excel on Windows saves as CSV."""
_CANDIDATES = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", WESTERN]


def decode(content: bytes, where: object, encoding: str | None = None, fix: str = "") -> tuple[str, str]:
    """The text, without a byte order mark, and the name of its encoding. `fix` ends the error's message."""
    try:
        if encoding:
            return content.decode(encoding).removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        raise BadInput(f"{where} cannot be read as {encoding} ({error}). {fix}".strip()) from None
    # Tables and logs look like noise beside prose, so no candidate is dropped for how it looks.
    found = charset_normalizer.from_bytes(
        content, cp_isolation=_CANDIDATES, threshold=10.0, preemptive_behaviour=False
    ).best()
    if found is None:
        raise BadInput(f"{where} is not UTF-8, UTF-16 or Western text. {fix or 'Save it as UTF-8.'}")
    return str(found), found.encoding
