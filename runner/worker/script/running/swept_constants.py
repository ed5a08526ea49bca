"""Compiles a swept script with the values of one trial in place of its constants."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from types import CodeType
from typing import Any

from macml.runner.errors import BadInput
from macml.runner.policy.constants import Replace


def compile_with_constants(source: bytes, filename: str, constants: Mapping[str, str]) -> CodeType:
    """Compile a module in which each of the `constants` is assigned the given source text."""
    if not constants:
        return compile(source, filename, "exec", dont_inherit=True)
    replace = Replace(constants)
    tree: Any = replace.visit(ast.parse(source, filename))
    check_replaced(replace, constants)
    return compile(tree, filename, "exec", dont_inherit=True)


def check_replaced(replace: Replace, constants: Mapping[str, str]) -> None:
    """Raise BadInput if the script did not assign one of the swept constants."""
    for name in constants.keys() - replace.replaced:
        raise BadInput(
            f"--sweep {name}: the script no longer assigns it. Undo the edit, or start a new sweep."
        )
