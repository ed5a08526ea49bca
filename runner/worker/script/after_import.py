"""Runs our code as soon as the script has imported a module, so that we never import one before it does."""

from __future__ import annotations

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from macml.callbacks.patching import wrap

During = Callable[[str], contextlib.AbstractContextManager[Any]]


def after_import(
    hooks: Mapping[str, Callable[[Any], object]], during: During = contextlib.nullcontext
) -> None:
    """Call each hook with its module once that is imported, with `during` around the import.

    Of two calls that name one module, the later wins.
    """
    waiting = dict(hooks)
    for name in [name for name in waiting if name in sys.modules]:
        waiting.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _Finder(waiting, during))


class _Finder(importlib.abc.MetaPathFinder):
    """Finds the modules that have a hook, and runs the hook after each has loaded."""

    def __init__(self, hooks: dict[str, Callable[[Any], object]], during: During) -> None:
        self._hooks = hooks
        self._during = during

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a module that has a hook, with a loader that calls it. Leave others to Python."""
        spec = PathFinder.find_spec(fullname, path) if fullname in self._hooks else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, stock: Callable[[ModuleType], None], module: ModuleType) -> None:
        """Execute a module, and then its hook."""
        name = module.__name__
        with self._during(name):
            stock(module)
        if (hook := self._hooks.pop(name, None)) is not None:
            hook(sys.modules[name])
