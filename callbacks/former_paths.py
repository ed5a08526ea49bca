"""Keeps the import paths of earlier releases working. `former_paths.txt` says where their names now live."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class Home(NamedTuple):
    modules: list[str]
    renamed: dict[str, str]


@functools.cache
def homes() -> dict[str, Home]:
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    return {
        f"macml.{former}": Home(
            [f"macml.{word}" for word in words if "=" not in word],
            dict(word.split("=") for word in words if "=" in word),
        )
        for former, *words in (line.split() for line in lines if not line.startswith("#"))
    }


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not fullname.startswith("macml.") or fullname not in homes():
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or spec.loader is None:  # A folder that only has stale bytecode is no module.
            return ModuleSpec(fullname, _Forwarding(None), is_package=True)
        spec.loader = _Forwarding(spec.loader)
        return spec


class _Forwarding(importlib.abc.Loader):
    """Loads the module that has this name today, if there is one, and looks up what it lacks elsewhere."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)  # `python -m` and tracebacks ask a loader for the code.

    def exec_module(self, module: ModuleType) -> None:
        if self._own is not None:
            self._own.exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_look_up, module)


def _look_up(former: ModuleType, name: str) -> Any:
    # `from package import module` asks for the attribute first, and must not load a sibling for that.
    if not name.startswith("_") and not PathFinder.find_spec(name, vars(former).get("__path__", [])):
        home = homes()[former.__name__]
        for module in map(importlib.import_module, home.modules):
            if (present := home.renamed.get(name, name)) in vars(module):
                return getattr(module, present)
    raise AttributeError(f"module {former.__name__!r} has no attribute {name!r}")


sys.meta_path.insert(0, _Finder())
