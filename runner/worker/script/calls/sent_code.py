"""A digest of the code that `macml.runner.fit` has sent to its worker by value, and so has no source file.

The pickle itself will not do, since it differs from one process to the next. This walks from the callbacks and the
model's classes to the functions, constants and plain attributes that they use.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

from macml.runner.records.input_log import text_digest

_PLAIN = (str, bytes, int, float, bool, type(None))
_DEEPEST = 8


def digest_of_sent_code(things: Iterable[Any]) -> str | None:
    """Return a digest that changes with an edit to any of the caller's code that these objects hold."""
    return text_digest(repr([_describe(thing, _DEEPEST) for thing in things]))


def _describe(thing: Any, depth: int) -> Any:
    """Return plain values that stand for an object, without file names, line numbers or addresses."""
    if isinstance(thing, _PLAIN):
        return thing
    parts = _parts_of(thing) if depth else []
    return [type(thing).__name__, *(_describe(part, depth - 1) for part in parts)]


def _parts_of(thing: Any) -> list[Any]:
    """Return what an object's behaviour depends on, as far as that is the caller's own."""
    if isinstance(thing, list | tuple):
        return list(thing[:100])
    if isinstance(thing, dict):
        return list(thing.items())[:100]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_names, *thing.co_consts]
    if isinstance(thing, types.FunctionType) and thing.__module__ == "__main__":
        used = [thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__]
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return [
            thing.__code__,
            thing.__defaults__,
            *used,
            *(one for one in cells if not isinstance(one, type)),
        ]
    if isinstance(thing, type):
        own = [base for base in thing.__mro__ if base.__module__ == "__main__"]
        return [
            value for base in own for name, value in sorted(vars(base).items()) if name != "__firstlineno__"
        ]
    if hasattr(thing, "on_epoch_end"):  # A callback.
        return [type(thing), *(value for _, value in sorted(vars(thing).items()))]
    return []
