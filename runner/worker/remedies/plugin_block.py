"""Keeps `import tensorflow` from loading device plugins. It has no switch for that, and a plugin that fails
to load takes the import with it."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_LOADER_MODULE = "tensorflow.python.framework.load_library"


def block_plugins() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = (
            importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == _LOADER_MODULE else None
        )
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(fullname, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        load = module.load_library
        module.load_library = lambda path: None if "tensorflow-plugins" in str(path) else load(path)
        module.load_pluggable_device_library = lambda path: None
