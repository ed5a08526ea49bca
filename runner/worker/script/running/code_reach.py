"""Works out which of a script's code can have run by a given moment.

A typo after `fit` must cost no training, while an edit to anything that led up to the checkpoint must. Line coverage
cannot tell the two apart, because AutoGraph runs generated copies of `call` and `test_step`. So this module reads the
syntax trees and the stack, and leaves out only code that cannot have run yet:

- the statements after the running one in each frame, outside any loop around it, and
- the functions and classes that only such code names.

Two attempts have run the same code if what remains is the same. Wherever there is doubt, code counts as having run.
"""

from __future__ import annotations

import ast
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_REPEATING = (*_LOOPS, ast.comprehension, ast.Lambda)
# Code that uses one of these may call a function without naming it.
_LOOKUPS = {"globals", "locals", "eval", "exec", "__dict__", "getmembers", "modules"}
_LOOKUPS |= {"import_module", "__import__", "instantiate", "get_method", "locate", "Fire"}
# Libraries call these on any object that has them, whatever its class derives from.
_PROTOCOL_METHOD = re.compile(
    r"_.*|(on|set|get|from|to)_.*|.*(fit|transform|predict|read|write).*"
    r"|call|build|score|split|keys|items|values|close|flush|seek|tell|numpy|shape|dtype|update|default"
)
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "function"}


class StackEntry(NamedTuple):
    """One running frame of the user's code."""

    unit: str
    """The name of its file, or of its cell in a notebook."""
    line: int
    function: str
    """The name of its code object, such as `main` or `<module>`."""
    may_have_run_before: bool = False


@dataclass
class Mentions:
    """The names that some code uses."""

    used: Counter[str] = field(default_factory=Counter)
    quoted: set[str] = field(default_factory=set)
    """The names in strings, by which `getattr` or a library may look something up."""
    imported: set[str] = field(default_factory=set)
    has_dynamic_lookup: bool = False

    def __contains__(self, name: str) -> bool:
        """Return whether the code uses or quotes the name."""
        return name in self.used or name in self.quoted

    def add(self, node: ast.AST) -> None:
        """Take in the names that this one node uses."""
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                self.used[name] += 1
                self.has_dynamic_lookup |= name in _LOOKUPS
            case ast.AugAssign(target=ast.Name(id=name)):
                self.used[name] += 1
            case ast.alias(name=name, asname=other_name):
                self.imported.update(name.split("."))
                if other_name:
                    self.quoted.add(name)
            case ast.ImportFrom(module=str(module)):
                self.imported.update(module.split("."))
            case ast.Constant(value=str(text)):
                self.quoted.add(re.split(r"[.:>]", text)[-1])
            case ast.Call():
                self._add_call(node)

    def _add_call(self, call: ast.Call) -> None:
        """Take in what a call looks up by a computed name, or runs as an IPython magic."""
        name = _last_name(call.func)
        if name == "getattr" and len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
            # `getattr(keras.optimizers, name)` finds nothing of the user's, and is common.
            self.has_dynamic_lookup |= not re.match(r"(keras|tf|np)\b", ast.unparse(call.args[0]))
        elif name == "vars" and not call.args:
            self.has_dynamic_lookup = True
        elif name in ("run_line_magic", "run_cell_magic", "system", "getoutput"):
            for argument in call.args:
                self.quoted.update(re.findall(r"\w+", str(getattr(argument, "value", ""))))


class CodeReach:
    """The code that can have run when the statements on `stack`, outermost first, have ended."""

    def __init__(self, trees: Mapping[str, ast.Module], stack: Sequence[StackEntry]) -> None:
        self._trees = trees
        self._frames = [_locate(trees[entry.unit], entry) for entry in stack]
        self._left_out: set[ast.AST] = set()
        self.mentions = Mentions()
        # Leaving out the rest of a frame may remove a second call of its function, so start from all frames.
        count = len(stack)
        while True:
            self._leave_out_what_follows(count)
            first_time = self._count_frames_that_run_for_the_first_time(stack)
            if first_time >= count:
                break
            count = first_time

    def digests(self) -> dict[str, str]:
        """Return, for each file or cell, a digest of its code that can have run."""
        return {
            unit: hashlib.sha256(self._dump(tree).encode(errors="replace")).hexdigest()[:16]
            for unit, tree in self._trees.items()
        }

    def _count_frames_that_run_for_the_first_time(self, stack: Sequence[StackEntry]) -> int:
        """Count the outer frames whose later statements cannot have run in an earlier call either."""
        for index, (entry, frame) in enumerate(zip(stack, self._frames, strict=True)):
            if frame is None or entry.may_have_run_before:
                return index
            caller = self._frames[index - 1] if index else None
            if caller is not None and caller.may_repeat:
                return index
            if frame.called_as is not None and not self._is_called_only_by(frame.called_as, caller):
                return index
        return len(stack)

    def _is_called_only_by(self, name: str, caller: _FramePosition | None) -> bool:
        """Return whether the one mention of a function in all that can have run is in the caller's statement."""
        if caller is None or self.mentions.has_dynamic_lookup or self.mentions.used[name] != 1:
            return False
        return any(_last_name(node) == name for node in ast.walk(caller.statement))

    def _leave_out_what_follows(self, count: int) -> None:
        """Leave out the later statements of the first `count` frames, and then what nothing else names."""
        self._left_out = {node for frame in self._frames[:count] if frame for node in frame.following}
        # With no frame, the calls come from code that we cannot see.
        self.mentions = Mentions(has_dynamic_lookup=not self._frames)
        running = {scope for frame in self._frames if frame for scope in frame.scopes}
        base_names = {
            _last_name(base)
            for tree in self._trees.values()
            for node in ast.walk(tree)
            if isinstance(node, ast.ClassDef)
            for base in node.bases
        }
        waiting: dict[ast.AST, tuple[str, str]] = {}
        ready: list[tuple[str, ast.AST]] = list(self._trees.items())
        while ready:
            unit, node = ready.pop()
            self.mentions.add(node)
            for child in ast.iter_child_nodes(node):
                if child in self._left_out:
                    continue
                if child not in running and _runs_only_if_named(child, node, base_names):
                    waiting[child] = unit, getattr(child, "name", "")
                else:
                    ready.append((unit, child))
            if not ready:
                ready = [(unit, one) for one, (unit, name) in waiting.items() if self._is_named(unit, name)]
                for _, definition in ready:
                    del waiting[definition]
        self._left_out.update(waiting)

    def _is_named(self, unit: str, name: str) -> bool:
        """Return whether the code seen so far, or a library on its behalf, may call `name` in this unit."""
        if name in self.mentions or self.mentions.has_dynamic_lookup:
            return True
        is_running = any(frame and frame.scopes[0] is self._trees[unit] for frame in self._frames)
        module = unit.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2]
        # A module that none of the user's code imports was loaded by a library, which may call anything in it.
        return unit.endswith(".py") and not is_running and module not in self.mentions.imported

    def _dump(self, value: object) -> str:
        """Write out a tree without its line numbers, and without the nodes that are left out."""
        if isinstance(value, ast.AST):
            fields = ",".join(self._dump(part) for _, part in ast.iter_fields(value))
            return f"{type(value).__name__}({fields})"
        if isinstance(value, list):
            return f"[{','.join(self._dump(item) for item in value if item not in self._left_out)}]"
        return repr(value)


@dataclass(frozen=True)
class _FramePosition:
    """Where a frame stands in its tree."""

    scopes: list[ast.AST]
    """The module, and then each class and function around the running statement."""
    statement: ast.AST
    """The running statement, or the outermost loop around it."""
    following: list[ast.AST]
    """The statements of the frame's own scope that come after that."""

    @property
    def may_repeat(self) -> bool:
        """Whether the statement may make the same call more than once."""
        return any(isinstance(node, _REPEATING) for node in ast.walk(self.statement))

    @property
    def called_as(self) -> str | None:
        """The name by which other code calls the frame's function, or None for a module."""
        names = [scope.name for scope in self.scopes if isinstance(scope, _DEFINITIONS)]
        if names[-1:] == ["__init__"]:
            names.pop()
        return names[-1] if names else None


def _locate(tree: ast.Module, entry: StackEntry) -> _FramePosition | None:
    """Find a frame's running statement. Returns None for a lambda, a comprehension and the like."""
    path: list[ast.AST] = [tree]
    while inner := [node for node in _statements_in(path[-1]) if _spans(node, entry.line)]:
        path.append(inner[-1])
    scopes: list[ast.AST] = [node for node in path[:-1] if isinstance(node, (ast.Module, *_DEFINITIONS))]
    if not scopes or getattr(scopes[-1], "name", "<module>") != entry.function:
        return None
    within = path[path.index(scopes[-1]) :]
    statement = next((node for node in within if isinstance(node, _LOOPS)), within[-1])
    following = [
        node
        for parent in within[: within.index(statement)]
        for node in _statements_in(parent)
        if _first_line(node) > entry.line
    ]
    return _FramePosition(scopes, statement, following)


def _statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements, `except` clauses and `case` clauses directly inside a node."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield child


def _first_line(node: ast.AST) -> int:
    """Return the line on which a statement or a clause starts."""
    return getattr(getattr(node, "pattern", node), "lineno", 0)


def _spans(node: ast.AST, line: int) -> bool:
    """Return whether a statement or a clause covers the line."""
    last = node.body[-1] if isinstance(node, ast.match_case) else node
    return _first_line(node) <= line <= getattr(last, "end_lineno", 0)


def _runs_only_if_named(node: ast.AST, parent: ast.AST, base_names: set[str | None]) -> bool:
    """Return whether a node is a definition that has no effect until some code uses its name."""
    if not isinstance(node, _DEFINITIONS) or node.name.startswith("__"):
        return False
    if any(_last_name(decorator) not in _PLAIN_DECORATORS for decorator in node.decorator_list):
        return False
    if isinstance(node, ast.ClassDef):
        has_only_methods = all(isinstance(part, _FUNCTIONS) or _is_constant(part) for part in node.body)
        return has_only_methods and not (node.bases or node.keywords)
    if any(isinstance(part, ast.Call) for part in ast.walk(node.args)):  # A default is computed at once.
        return False
    if isinstance(parent, ast.ClassDef):
        # A library calls the methods of a subclass, or of a mixin, by names that the script never uses.
        is_plain_class = not (parent.bases or parent.decorator_list or parent.name in base_names)
        return is_plain_class and not _PROTOCOL_METHOD.fullmatch(node.name)
    return True


def _is_constant(statement: ast.stmt) -> bool:
    """Return whether a statement is a docstring, or assigns a literal."""
    return isinstance(getattr(statement, "value", None), ast.Constant)


def _last_name(node: ast.AST) -> str | None:
    """Return `fit` for the expressions `fit` and `model.fit`, and None for any other kind."""
    return getattr(node, "attr", getattr(node, "id", None))
