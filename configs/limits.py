"""What values a key takes, as part of its type."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Range:
    """Limits a number to the values for which `holds` is true. `wording` describes them in an error message."""

    wording: str
    holds: Callable[[float], bool]


class OneOf:
    """Limits a key to a few choices."""

    def __init__(self, *choices: object) -> None:
        """Keep the values that the key may take."""
        self.choices = choices


class Exists:
    """Limits a key to a path that exists, or to one of `words`."""

    def __init__(self, *words: str) -> None:
        """Keep the words that the key may take in place of a path."""
        self.words = words


Limit = Range | OneOf | Exists

AT_LEAST_ONE = Range("at least 1", lambda value: value >= 1)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)

Count = Annotated[int, AT_LEAST_ONE]
Whole = Annotated[int, NOT_NEGATIVE]
Amount = Annotated[float, NOT_NEGATIVE]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
Share = Annotated[float, Range("at least 0 and below 1", lambda value: 0 <= value < 1)]
Seed = Annotated[int, Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)]
Existing = Annotated[str, Exists()]


def limits_of(kind: Any, prefix: str = "") -> dict[str, Limit]:
    """Return the limit of each dotted key of a dataclass, of its subclasses and of the dataclasses inside it.

    The limit of a list is that of its items.
    """
    found: dict[str, Limit] = {}
    for name, hint in typing.get_type_hints(kind, include_extras=True).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= limits_of(hint, f"{prefix}{name}.")
        elif limit := next(_limits_within(hint), None):
            found[prefix + name] = limit
    for subclass in kind.__subclasses__():
        found |= limits_of(subclass, prefix)
    return found


def _limits_within(hint: Any) -> Iterator[Limit]:
    """Yield every limit that is annotated anywhere inside a type hint."""
    for part in typing.get_args(hint):
        if isinstance(part, Limit):
            yield part
        else:
            yield from _limits_within(part)
