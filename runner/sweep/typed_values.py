"""Keeps the spelling of swept values that a script takes as text.

Hydra reads `1.10` as a number and hands it on as `1.1`. In quotes, it passes through any sweeper unchanged.
"""

from __future__ import annotations

import re

_CHOICE = re.compile(r"\s*choice\((.*)\)\s*", re.DOTALL)
_NUMBER = r"[-+]?(?:[\d_.]+(?:e[-+]?[\d_]+)?|inf|nan)"
_RESPELT = re.compile(rf"{_NUMBER}|true|false", re.IGNORECASE)
_RESPELT_IN_AN_ARGUMENT = re.compile(rf"{_RESPELT.pattern}|null|\[[-+\d_.e,\[\] ]*\]", re.IGNORECASE)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\.|.""", re.DOTALL)


def protected(values: str, *, is_argument: bool) -> str:
    """Put quotes around each value of a sweep that Hydra might spell in another way.

    In place of a constant, `null` stays None and a list stays a list. An argument is always text.
    """
    if choice := _CHOICE.fullmatch(values):
        return f"choice({protected(choice[1], is_argument=is_argument)})"
    respelt = _RESPELT_IN_AN_ARGUMENT if is_argument else _RESPELT
    return ",".join(
        f"'{item.strip()}'" if respelt.fullmatch(item.strip()) else item for item in _items(values)
    )


def as_typed(value: str) -> str | None:
    """Return one value without the quotes that `protected` gave it, or None if it has none of those."""
    inner = value[1:-1]
    return inner if value == f"'{inner}'" and _RESPELT_IN_AN_ARGUMENT.fullmatch(inner) else None


def _items(values: str) -> list[str]:
    """Split a sweep's values at the commas that lie outside all brackets and quotes."""
    items = [""]
    depth = 0
    for token in _TOKEN.findall(values):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return items
