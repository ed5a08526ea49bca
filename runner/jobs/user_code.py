"""Finds and checks the user's `_target_`s by reading their source, since importing it would load TensorFlow."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput


def targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and the value of every `_target_` in a config."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for name, value in children:
        if name == "_target_" and value is not None:
            yield f"{key}_target_", str(value)
        else:
            yield from targets(value, f"{key}{name}.")


def source_file(key: str, target: str) -> Path | None:
    """Return the file that defines `target`, or None if it is ours or Keras's. Raises BadInput if there is none."""
    parts = target.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts) or parts[-1] == "py":
        raise BadInput(f"{key} is {target}, but must be a module and a name in it, such as my_module.build.")
    if parts[0] in ("macml", "keras", "tensorflow"):
        return None
    spec = PathFinder.find_spec(parts[0], [str(Path.cwd())])
    if spec is None or spec.origin is None:  # As in Python, a bare folder gives way to an installed package.
        spec = _installed(parts[0]) or spec
    if spec is None:
        near = suggestion(parts[0], [path.stem for path in Path.cwd().glob("*.py")], listed=0)
        raise BadInput(
            f"{key} is {target}, but there is no module {parts[0]} in {Path.cwd()} or installed.{near}"
        )
    depth = 1
    while depth < len(parts) - 1 and spec.submodule_search_locations:
        inner = PathFinder.find_spec(parts[depth], list(spec.submodule_search_locations))
        if inner is None:
            break
        spec = inner
        depth = depth + 1
    if spec.origin is None and spec.submodule_search_locations:
        raise BadInput(f"{key} is {target}, but {'.'.join(parts[:depth])} has no module {parts[depth]}.")
    if not (spec.origin or "").endswith(".py"):
        return None
    path = Path(str(spec.origin))
    names = _defined_names(path)
    if names is not None and parts[depth] not in names:
        raise BadInput(
            f"{key} is {target}, but {path} has no {parts[depth]}.{suggestion(parts[depth], names, 0)}"
        )
    return path


def _installed(name: str) -> ModuleSpec | None:
    """Return the spec of an installed top-level module without importing it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return importlib.util.find_spec(name)


def _defined_names(path: Path) -> Iterable[str] | None:
    """Return every name that a module may bind, or None where only running it can tell."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return None  # The worker shows it, with Python's own traceback.
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
    return None if names & {"*", "__getattr__", "globals", "exec", "setattr"} else sorted(names)
