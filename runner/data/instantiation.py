"""Calls what a config names. Hydra's own `instantiate` would wrap the user's exceptions in its own."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput


def locate(target: str, key: str) -> Any:
    """Import and return the object at the dotted path `target`, or raise a BadInput that names the config's `key`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    found: Any = None
    parts = target.split(".")
    for depth, part in enumerate(parts, 1):
        name = ".".join(parts[:depth])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # The module is there, and one of its own imports is not.
            near = suggestion(part, [known for known in dir(found) if not known.startswith("_")], 0)
            raise BadInput(f"{key} names {target}, but there is no {name}.{near}") from None
    return found


def parameters(function: Callable[..., Any]) -> set[str]:
    """Return the names of a function's parameters."""
    return set(inspect.signature(function).parameters)


def instantiate(node: Any, key: str, *arguments: Any, offers: dict[str, Any] | None = None) -> Any:
    """Build the objects in a config node: call each `_target_` with its sibling keys, and with those `offers`
    that it takes.
    """
    if isinstance(node, list):
        return [instantiate(item, f"{key}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    keywords = {
        name: instantiate(value, f"{key}.{name}") for name, value in node.items() if name != "_target_"
    }
    if "_target_" not in node:
        return keywords
    target = node["_target_"]
    function = locate(target, f"{key}._target_")
    if not callable(function):
        raise BadInput(f"{key}._target_ is {target}, which is not a function or a class.")
    signature = inspect.signature(function)
    keywords = {
        name: value for name, value in (offers or {}).items() if name in signature.parameters
    } | keywords
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        unknown = [name for name in keywords if name not in signature.parameters]
        near = suggestion(unknown[0], signature.parameters, 0) if unknown else ""
        raise BadInput(
            f"{target}{signature} cannot be called with the keys of {key}: {error}.{near}"
        ) from None
    if not target.startswith(("keras.", "tensorflow.")):
        return function(*arguments, **keywords)
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{target} refuses the keys of {key}: {error}") from None
