"""Tells the user's own modules from installed libraries, and can put their variables back as they once were."""

from __future__ import annotations

import contextlib
import functools
import numbers
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_MOST_KEYS = 200
_LARGEST_ARRAY_BYTES = 1 << 20


def is_users_module(module: ModuleType | None) -> bool:
    """Return whether a module is the user's own code, and neither an installed library nor part of macml."""
    attributes = getattr(module, "__dict__", {})
    name = str(attributes.get("__name__", "macml")).partition(".")[0]
    if name == "__main__":
        return True
    if name == "macml" or name in sys.stdlib_module_names:
        return False
    # A package with no `__init__.py` has a path and no file.
    try:
        location = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    except (KeyError, TypeError):  # It is no real module, or its parent has been removed.
        return False
    return isinstance(location, str) and not _is_installed(location, name)


@functools.cache
def _is_installed(location: str, package: str) -> bool:
    """Return whether a file of this top-level package lies in a folder that pip has installed into."""
    if re.search(r"/(site|dist)-packages/", location):
        return True
    root, found, _ = location.partition(f"/{package}/")  # As after `pip install --target`.
    return bool(found) and any(Path(root).glob(f"{package}*.dist-info"))


def list_users_modules() -> list[ModuleType]:
    """Return the user's own modules that have been imported."""
    # multiprocessing lists `__main__` under a second name.
    return list(dict.fromkeys(filter(is_users_module, list(sys.modules.values()))))


class ModuleConstants:
    """The small values among the variables of the user's modules, as they are when this is made."""

    def __init__(self) -> None:
        self._values = [
            (vars(module), name, dict(value) if type(value) is dict else value)
            for module in list_users_modules()
            for name, value in list(vars(module).items())
            if not name.startswith("__") and _is_small(value)
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Give the variables those values for the length of a block."""
        present = [
            (variables, name, variables[name]) for variables, name, _ in self._values if name in variables
        ]
        for variables, name, value in self._values:
            variables[name] = value
        try:
            yield
        finally:
            for variables, name, value in present:
                variables[name] = value


def _is_small(value: Any) -> bool:
    """Return whether holding on to a value costs little memory. The script may want to free any other."""
    kind = type(value)
    if kind in (dict, tuple, list):
        items = value.values() if kind is dict else value
        return len(value) <= _MOST_KEYS and all(
            isinstance(item, (numbers.Number, str, type(None))) for item in items
        )
    if kind.__name__ == "ndarray":
        return value.base is None and value.nbytes <= _LARGEST_ARRAY_BYTES
    return issubclass(kind, (numbers.Number, str, type(None)))
