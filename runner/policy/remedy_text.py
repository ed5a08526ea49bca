"""Remedies as users read them, and as they write them in `fallback.start_with`."""

from __future__ import annotations

from collections.abc import Iterable

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.policy.plan import LAYER_SEPARATOR, RESTARTS, argument_of, name_of
from macml.runner.policy.remedies import REMEDIES

HOW_TO_GET_MLX = "In macml-train's folder: pip install '.[mlx]'"


def announce(remedy: str) -> str:
    *first, last = argument_of(remedy).split(LAYER_SEPARATOR)
    if len(first) > 4:
        first, last = first[:3], f"{len(first) - 2} more layers"
    argument = f"{', '.join(first)} and {last}" if first else last
    return REMEDIES[name_of(remedy)].announcement.format(argument)


def parse_remedies(texts: Iterable[str]) -> tuple[str, ...]:
    """Check `fallback.start_with`. Restarts pass and are dropped, so a summary's list can be pasted in."""
    return tuple(_parse_remedy(str(text)) for text in texts if text not in RESTARTS)


def _parse_remedy(text: str) -> str:
    name, argument = name_of(text), argument_of(text)
    if name not in REMEDIES:
        raise BadInput(f"fallback.start_with: {name} is not a remedy.{suggestion(name, REMEDIES)}")
    if name == "micro_batch":
        if argument and not (argument.isdecimal() and int(argument) >= 2):
            raise BadInput(f"fallback.start_with: {text} needs 2 or more parts, as in micro_batch:4.")
        return f"micro_batch:{argument or 2}"
    if name == "pin_to_cpu" and not argument:
        raise BadInput("fallback.start_with: pin_to_cpu needs layer names, as in pin_to_cpu:dense/dense_1.")
    if name != "pin_to_cpu" and argument:
        raise BadInput(f"fallback.start_with: {name} takes no argument. Remove ':{argument}'.")
    return text
