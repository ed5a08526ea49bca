"""Recognises a download that every trial of a sweep needs, so that it can stay in the project.

A trial's files are taken away when it ends, or the next would read them by accident. But "if it is missing, fetch it"
would then fetch again in every trial. What such a block writes may stay if it cannot differ between trials: no code that
can have run by the end of the block uses a swept name, and the block draws no number from the run's seed.
"""

from __future__ import annotations

import ast
import itertools
import os
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from macml.runner.worker.script.running.code_reach import StackEntry
from macml.runner.worker.script.running.stored_code import StoredCode

_READS_THE_ARGUMENTS = {"argv", "parse_args", "parse_known_args", "FLAGS", "command", "run", "main"}
_USES_A_BUILT_IN_NAME = {"compile", "fit"}


@dataclass(frozen=True)
class _Block:
    """An `if` statement that has found a path missing, and is still running."""

    number: int
    stack: list[StackEntry]
    """The frames around it, whose last stands at its condition."""
    body: range
    random_state: object


class SharedDownloads:
    """Says of each change to a file whether it is part of such a block."""

    def __init__(self, code: StoredCode, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of the trial's job."""
        self._code = code
        self._block: _Block | None = None
        self._numbers = itertools.count(1)
        constants = arguments.get("constants", {})
        built_in = arguments.get("built_in", {})
        self._swept_names = {name.partition(".")[0] for name in constants}
        if built_in:
            self._swept_names |= _USES_A_BUILT_IN_NAME
        if len(arguments["swept"]) > len(constants) + len(built_in):
            self._swept_names |= _READS_THE_ARGUMENTS

    def note_existence_test(self, path: str) -> None:
        """Start a block if the user's code is testing, in an `if`, for a path that is missing."""
        stack = self._stack()
        if not stack or os.path.lexists(path) or self.number_under_way() is not None:
            return
        self._block = None
        statement = _if_statement_at(self._code.tree_of(stack[-1].unit), stack[-1].line)
        if statement is None:
            return
        mentions = self._code.reach(stack).mentions
        if not (mentions.has_dynamic_lookup or any(name in mentions for name in self._swept_names)):
            body = range(statement.body[0].lineno, (statement.body[-1].end_lineno or 0) + 1)
            self._block = _Block(next(self._numbers), stack, body, _random_state())

    def number_under_way(self) -> int | None:
        """Return the number of the block in which the present code runs, negated if it has drawn random numbers."""
        block = self._block
        if block is None:
            return None
        *callers, own = block.stack
        stack = self._stack()
        if len(stack) < len(block.stack) or stack[: len(callers)] != callers:
            return None
        now = stack[len(callers)]
        if now.unit != own.unit or now.line not in block.body:
            return None
        return block.number if block.random_state == _random_state() else -block.number

    def _stack(self) -> list[StackEntry]:
        """Return where each frame of the user's code stands now."""
        return [self._code.entry_for(frame) for frame in self._code.running_frames()]


def _if_statement_at(tree: ast.Module, line: int) -> ast.If | None:
    """Return the `if` statement whose condition lies on this line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            return node
    return None


def _random_state() -> object:
    """Return a value that changes whenever Python's or NumPy's global generator draws."""
    numpy_random = sys.modules.get("numpy.random")
    numpy_state = numpy_random.get_state() if numpy_random else None
    return random.getstate(), numpy_state and (numpy_state[1].tobytes(), *numpy_state[2:])
