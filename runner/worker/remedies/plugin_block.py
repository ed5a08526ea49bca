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
    """Make a later `import tensorflow` in this process skip its device plugins."""
    sys.meta_path.insert(0, _PluginBlockingFinder())


class _PluginBlockingFinder(importlib.abc.MetaPathFinder):
    """Hands TensorFlow's library-loading module to our loader."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Return a spec with our loader for TensorFlow's `load_library` module, and None for any other."""
        spec = (
            importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == _LOADER_MODULE else None
        )
        if spec is not None and spec.origin is not None:
            spec.loader = _PluginBlockingLoader(fullname, spec.origin)
        return spec


class _PluginBlockingLoader(importlib.machinery.SourceFileLoader):
    """Loads TensorFlow's library-loading module, and patches it."""

    def exec_module(self, module: Any) -> None:
        """Run the module, and then make its functions skip device plugins."""
        super().exec_module(module)
        load = module.load_library
        module.load_library = lambda path: None if "tensorflow-plugins" in str(path) else load(path)
        module.load_pluggable_device_library = lambda path: None
