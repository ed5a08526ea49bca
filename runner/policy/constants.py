"""A script's top-level constants: which names a sweep may replace, and the syntax tree with them replaced.

A name is `lr`, or `params.lr` for a key of a dict, a keyword of a call, or an attribute of a class.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Constants:
    """An index of a script's top-level constants, with the lines that assign each."""

    def __init__(self, trees: Sequence[ast.Module]) -> None:
        """Index the assignments in these trees: one for a script, or one for each cell of a notebook."""
        self.values: dict[str, ast.expr] = {}
        self._lines: dict[str, list[int]] = defaultdict(list)
        for tree in trees:
            for name, value in _assignments(_unchained(tree).body):
                self.values[name] = value
            for name, line in _bindings(tree):
                self._lines[name].append(line)

    def resolve(self, name: str) -> str | None:
        """Return the constant that holds this name's value, or None.

        After `config = Config()`, that of `config.lr` is `Config.lr`.
        """
        if name in self.values:
            return name
        owner, _, rest = name.partition(".")
        made = self.values.get(owner)
        if not isinstance(made, ast.Call) or made.args:
            return None
        of_its_class = f"{_dotted(made.func)}.{rest}"
        return of_its_class if of_its_class in self.values else None

    def assigned_again(self, name: str) -> list[int]:
        """Return the lines that assign this name, or what holds it, if there are several. Otherwise return []."""
        parts = name.split(".")
        found = self.resolve(name)
        lines = [self._lines.get(".".join(parts[:end]), []) for end in range(1, len(parts) + 1)]
        if found not in (None, name):
            lines[-1] = [*self._lines.get(str(found), []), *lines[-1]]
        return next((each for each in lines if len(each) > 1), [])

    def is_bound(self, name: str) -> bool:
        """Return whether the script assigns this top-level name anywhere."""
        return name in self._lines

    @property
    def literals(self) -> list[str]:
        """Return the names that are assigned a literal exactly once, which are worth suggesting for a sweep."""
        return [
            name
            for name, value in self.values.items()
            if not isinstance(value, ast.Dict) and is_literal(value) and not self.assigned_again(name)
        ]


def is_literal(value: ast.expr) -> bool:
    """Return whether an expression uses no name and no lambda."""
    return not any(isinstance(node, ast.Name | ast.Lambda) for node in ast.walk(value))


class Replace(ast.NodeTransformer):
    """Puts each value where its constant is assigned. Every node keeps its line."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        """Prepare to replace constants. `sources` holds the Python text of each name's new value."""
        self._sources = sources
        self._new: dict[ast.AST, str] = {}
        self.replaced: set[str] = set()

    def visit(self, node: ast.AST) -> ast.AST:
        """Return the new value in place of a swept constant's value, and any other node with its children visited."""
        if isinstance(node, ast.Module):
            found = [pair for pair in _assignments(_unchained(node).body) if pair[0] in self._sources]
            self._new = {value: self._sources[name] for name, value in found}
            self.replaced.update(name for name, _ in found)
        if node not in self._new:
            return self.generic_visit(node)
        new = ast.parse(self._new[node], mode="eval").body
        for part in ast.walk(new):
            ast.copy_location(part, node)
        return new


def _unchained(tree: ast.Module) -> ast.Module:
    """Rewrite each `width = height = 32` in place as an assignment of two values, so that one of them can change."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and len(node.targets) > 1 and isinstance(node.value, ast.Constant):
            values: list[ast.expr] = [ast.Constant(node.value.value) for _ in node.targets]
            node.targets = [ast.Tuple(node.targets, ast.Store())]
            node.value = ast.Tuple(values, ast.Load())
            ast.fix_missing_locations(node)
    return tree


def _assignments(body: Iterable[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.expr]]:
    """Yield the dotted name and the value of each assignment that runs at most once, outside any loop or function."""
    for node in body:
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            yield from _pairs(node.targets[0], node.value, prefix)
        elif isinstance(node, ast.AnnAssign) and node.value is not None:
            yield from _pairs(node.target, node.value, prefix)
        elif isinstance(node, ast.ClassDef):
            yield from _assignments(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__" and prefix:
            own = ((name, value) for name, value in _assignments(node.body) if name.startswith("self."))
            yield from (
                (prefix + name.removeprefix("self."), value) for name, value in own if is_literal(value)
            )
        elif isinstance(node, ast.If | ast.With | ast.Try):
            handlers = (line for handler in getattr(node, "handlers", ()) for line in handler.body)
            yield from _assignments([*node.body, *getattr(node, "orelse", ()), *handlers], prefix)


def _pairs(target: ast.expr, value: ast.expr, prefix: str) -> Iterator[tuple[str, ast.expr]]:
    """Yield each dotted name that one assignment sets with its value, unpacking tuples."""
    if isinstance(target, ast.Tuple | ast.List) and isinstance(value, ast.Tuple | ast.List):
        if not any(isinstance(item, ast.Starred) for item in (*target.elts, *value.elts)):
            for one, its_value in zip(target.elts, value.elts, strict=False):
                yield from _pairs(one, its_value, prefix)
    elif (name := _dotted(target)) is not None:
        yield from _with_parts(prefix + name, value)


def _with_parts(name: str, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield a name with its value, and then `name.key` for each dict entry or keyword argument inside that value."""
    yield name, value
    parts: list[tuple[object, ast.expr]] = []
    if isinstance(value, ast.Dict):
        parts = [
            (getattr(key, "value", None), item) for key, item in zip(value.keys, value.values, strict=True)
        ]
    elif isinstance(value, ast.Call):
        parts = [(keyword.arg, keyword.value) for keyword in value.keywords]
        if len(value.args) == 1 and isinstance(value.args[0], ast.Dict):  # Such as EasyDict({...}).
            yield from list(_with_parts(name, value.args[0]))[1:]
    for key, item in parts:
        if isinstance(key, str):
            yield from _with_parts(f"{name}.{key}", item)


def _dotted(node: ast.AST) -> str | None:
    """Return the dotted name of a variable, an attribute or a string subscript, such as `params.lr`, or None."""
    match node:
        case ast.Name(id=name):
            return name
        case (
            ast.Attribute(value=owner, attr=key)
            | ast.Subscript(value=owner, slice=ast.Constant(value=str(key)))
        ):
            return (found := _dotted(owner)) and f"{found}.{key}"
    return None


def _bindings(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yield each top-level name, or part of one, with each line that gives it a value."""
    yield from _stores(tree, frozenset())
    # A key in a dict's display, a keyword and a class's attribute have no store to their dotted name.
    holders = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef | ast.Dict | ast.keyword))
    held = {part for holder in holders for part in ast.walk(holder) if part is not holder}
    yield from ((name, value.lineno) for name, value in _assignments(tree.body) if value in held)


def _stores(node: ast.AST, local: frozenset[str]) -> Iterator[tuple[str, int]]:
    """Yield the dotted name and the line of each store or `.update` under a node.

    `local` are the names that mean something else in its scope.
    """
    if isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
        inner = list(ast.walk(node))
        own = {one.id for one in inner if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        own |= {one.arg for one in inner if isinstance(one, ast.arg)}
        local = (local | own) - {name for one in inner if isinstance(one, ast.Global) for name in one.names}
    names: list[str | None] = []
    if isinstance(getattr(node, "ctx", None), ast.Store):
        names = [_dotted(node)]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "update":
        keys = [keyword.arg for keyword in node.keywords]
        keys += [getattr(key, "value", None) for one in node.args for key in getattr(one, "keys", ())]
        names = [f"{_dotted(node.func.value)}.{key}" for key in keys]
    for name in filter(None, names):
        if name.partition(".")[0] not in local:
            yield name, node.lineno  # type: ignore[attr-defined]
    if not (isinstance(node, ast.AnnAssign) and node.value is None):
        for child in ast.iter_child_nodes(node):
            yield from _stores(child, local)
