"""Compiles a swept script with its constants replaced, wherever this process or a child of it runs that file."""

from __future__ import annotations

import ast
import json
import os
import runpy
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner.errors import BadInput
from macml.runner.policy.constants import Replace

_FOR_CHILDREN = "MACML_CONSTANTS"


def compiled(path: str, constants: Mapping[str, str]) -> CodeType:
    source = Path(path).read_bytes()
    if not constants:
        return compile(source, path, "exec", dont_inherit=True)
    replace = Replace(constants)
    tree: Any = replace.visit(ast.parse(source, path))
    check_replaced(replace, constants)
    return compile(tree, path, "exec", dont_inherit=True)


def check_replaced(replace: Replace, constants: Mapping[str, str]) -> None:
    for name in constants.keys() - replace.replaced:
        raise BadInput(
            f"--sweep {name}: the script no longer assigns it. Undo the edit, or start a new sweep."
        )


def replace_on_import(script: str, constants: Mapping[str, str]) -> None:
    """For `-m`, for a helper that imports the script, and for the children of `multiprocessing`, which run it anew."""
    os.environ[_FOR_CHILDREN] = json.dumps([script, constants])

    def is_the_script(path: str) -> bool:
        return os.path.realpath(path) == os.path.realpath(script)

    def get_code(stock: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        return compiled(loader.path, constants) if is_the_script(loader.path) else stock(loader, name)

    def run_code(stock: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        path = code.co_filename
        return stock(compiled(path, constants) if is_the_script(path) else code, *args, **kwargs)

    wrap(SourceFileLoader, "get_code", get_code)
    wrap(runpy, "_run_code", run_code)


def replace_in_a_child() -> None:
    if given := os.environ.get(_FOR_CHILDREN):
        replace_on_import(*json.loads(given))
