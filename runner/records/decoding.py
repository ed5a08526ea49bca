"""Bytes to text, for every file that a user hands us."""

from __future__ import annotations

from macml.runner.errors import BadInput

WESTERN = "cp1252"
"""What Excel on Windows saves as CSV."""


def decode(content: bytes, where: object, encoding: str | None = None, fix: str = "") -> tuple[str, str]:
    """Decode bytes in the given or a detected encoding, and return the text and the encoding's name.

    A byte order mark is dropped. If decoding fails, `fix` ends the BadInput's message.
    """
    try:
        if encoding or not content:
            return content.decode(encoding or "utf-8").removeprefix("\ufeff"), encoding or "utf-8"
    except (LookupError, UnicodeError) as error:
        raise BadInput(f"{where} cannot be read as {encoding} ({error}). {fix}".strip()) from None
    from bs4 import UnicodeDammit

    # A byte order mark decides, or else the first of these that fits. Any other answer is a guess.
    found = UnicodeDammit(content, user_encodings=["utf-8", WESTERN])
    text = found.unicode_markup
    name = found.original_encoding
    is_guess = name not in (found.detector.sniffed_encoding, "utf-8", WESTERN)
    if text is None or name is None or is_guess or (text and found.contains_replacement_characters):
        raise BadInput(f"{where} is not UTF-8, UTF-16 or Western text. {fix or 'Save it as UTF-8.'}")
    return text, name
