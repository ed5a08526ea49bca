"""Undoes what terminals, notebooks and forums do to a log."""

from __future__ import annotations

import html
import itertools
import re

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The escape itself is often lost in a paste, or spelt out.
_PASTED_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|\ufffd|␛)\[[0-9;?]*[A-Za-z]|\[\d+(?:;\d+)*m")
_MARGIN = re.compile(r'^[ \t]*(?:(?:>[ \t]?)+|[│|][ \t]?|"(?=.*",?$))', re.MULTILINE)
_LOG_LINE = re.compile(
    r"\d{4}-\d\d-\d\d|[IWEF]\d{4} |Traceback|File \"|Epoch \d|WARNING|[\w.]+(Error|Exception):"
)
_DIGITS = str.maketrans("", "", "0123456789")
_NARROWEST_WRAP = 30
_MOST_CHARACTERS = 1 << 20


def readings(log: str) -> list[str]:
    """The log as it stands, and as it would be if its long lines were wrapped between words, or anywhere."""
    text = html.unescape(_PASTED_COLOUR.sub("", log)).replace("\xa0", " ").replace("’", "'").replace("‘", "'")  # noqa: RUF001
    lines = _without_repeats(_MARGIN.sub("", text).splitlines())
    plain = "\n".join(lines)
    if len(plain) > _MOST_CHARACTERS:
        return [f"{plain[: _MOST_CHARACTERS // 2]}\n{plain[-_MOST_CHARACTERS // 2 :]}"]
    return [plain, _unwrapped(lines, between_words=True), _unwrapped(lines, between_words=False)]


def _without_repeats(lines: list[str]) -> list[str]:
    """Of lines that differ only in their digits, the first few."""
    counts: dict[str, int] = {}
    kept = []
    for line in lines:
        pattern = line.translate(_DIGITS)
        counts[pattern] = counts.get(pattern, 0) + 1
        if counts[pattern] <= 5:
            kept.append(line)
    return kept


def _unwrapped(lines: list[str], between_words: bool) -> str:
    pieces = lines[:1]
    for before, line in itertools.pairwise(lines):
        first_word = (line.split() or [""])[0]
        if len(before) + len(first_word) < _NARROWEST_WRAP or not line.strip() or _LOG_LINE.match(line):
            pieces += ["\n", line]
        elif between_words:
            pieces[-1:] = [pieces[-1].rstrip(), " ", line.lstrip()]
        else:
            pieces.append(line)
    return "".join(pieces)
