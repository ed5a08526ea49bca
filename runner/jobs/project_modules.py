"""Finds the project's modules that a script may import, by reading its source.

A sweep stores them before its first trial. Waiting for the import would not do: only a late trial may reach it, and the
user may have edited the module by then.
"""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.jobs.swept_script import parse_script

_IMPORTS_BY_NAME = {"import_module", "__import__", "instantiate"}
_MOST_MODULES = 2000


def script_and_modules(script: Path, directory: Path) -> dict[str, bytes]:
    """Return the content of a script and of each module beside it or in `directory` that it may import."""
    roots = list(dict.fromkeys([script.resolve().parent, directory.resolve()]))
    contents: dict[str, bytes] = {}
    waiting = [script]
    while waiting and len(contents) < _MOST_MODULES:
        path = waiting.pop().resolve()
        if str(path) in contents or ("site-packages" in path.parts[:-1] and contents):
            continue
        with contextlib.suppress(OSError, BadInput):  # The trial that imports it says what is wrong.
            contents[str(path)] = path.read_bytes()
            for tree in parse_script(path, contents[str(path)]):
                waiting += _files_imported(tree, path, roots)
    return contents


def _files_imported(tree: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files that the import statements of one module may load."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(path.parents)[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _files_of(f"{node.module or ''}.{alias.name}", places)
        elif getattr(node, "attr", getattr(node, "id", None)) in _IMPORTS_BY_NAME:
            yield from _modules_near(roots[0])


def _files_of(dotted_name: str, roots: list[Path]) -> Iterator[Path]:
    """Yield the file of each package and module along a dotted name."""
    for place in roots:
        for part in filter(None, dotted_name.split(".")):
            place = place / part
            yield from filter(os.path.isfile, (place / "__init__.py", place.with_name(f"{part}.py")))


def _modules_near(folder: Path) -> Iterator[Path]:
    """Yield the modules in a folder and one level below it, any of which a computed name may stand for."""
    for pattern in ("*.py", "[!.]*/*.py"):
        yield from (path for path in folder.glob(pattern) if path.parent.name != "source")
