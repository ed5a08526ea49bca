"""Recognises a download that every trial of a sweep needs, so that it can stay in the project.

A trial's files are taken away when it ends, or the next would read them by accident. But "if it is missing, fetch it"
would then fetch again in every trial. What such a block writes may stay if it cannot differ between trials: no code that
can have run by the end of the block uses a swept name, and the block draws no number from the run's seed.
"""

from __future__ import annotations

import ast
import os
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from macml.runner.worker.script.running.stored_code import StoredCode

_READS_THE_ARGUMENTS = {"argv", "parse_args", "parse_known_args", "FLAGS", "command", "run", "main"}
_USES_A_BUILT_IN_NAME = {"compile", "fit"}


@dataclass(frozen=True)
class _Block:
    """An `if` statement that has found a path missing, and is still running."""

    number: int
    frame: FrameType
    lines: range
    random_state: object


class SharedDownloads:
    """Says of each change to a file whether it is part of such a block."""

    def __init__(self, code: StoredCode, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of the trial's job."""
        self._code = code
        self._block: _Block | None = None
        constants = arguments.get("constants", {})
        built_in = arguments.get("built_in", {})
        self._swept_names = {name.partition(".")[0] for name in constants}
        if built_in:
            self._swept_names |= _USES_A_BUILT_IN_NAME
        if len(arguments["swept"]) > len(constants) + len(built_in):
            self._swept_names |= _READS_THE_ARGUMENTS

    def note_existence_test(self, path: str) -> None:
        """Start a block if the user's code is testing, in an `if`, for a path that is missing."""
        frames = self._code.running_frames()
        if not frames or os.path.lexists(path) or self.number_under_way() is not None:
            return
        stack = [self._code.entry_for(frame) for frame in frames]
        statement = _if_statement_at(self._code.tree_of(stack[-1].unit), stack[-1].line)
        if statement is None:
            return
        mentions = self._code.reach(stack).mentions
        if not (mentions.has_dynamic_lookup or any(name in mentions for name in self._swept_names)):
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            number = self._block.number + 1 if self._block else 1
            self._block = _Block(number, frames[-1], lines, _random_state())

    def number_under_way(self) -> int | None:
        """Return the number of the block in which the present code runs, negated if it has drawn random numbers."""
        block = self._block
        if block is None or block.frame not in self._code.running_frames():
            return None
        if block.frame.f_lineno not in block.lines:
            return None
        return block.number if block.random_state == _random_state() else -block.number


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
