"""Works out from a script's source where its number of epochs comes from, and whether anything else depends on it.

A run can go on for more epochs only if its finished epochs are the same as those of the longer script. That fails if
the number also shapes a schedule or a callback. So the `epochs=` of the one fit call is followed back through variables
and parameters, and any other use of those before the end of training refuses.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from macml.runner.errors import BadInput
from macml.runner.jobs.script_flags import ScriptFlag, find_flags
from macml.runner.policy.constants import Constants

_PLACE_OF_EPOCHS = 3
_ONLY_SHOW = {"print", "info", "debug", "log_param", "log_params"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_START_ANEW = "Edit the number in the script, and start a new run."


@dataclass(frozen=True)
class EpochSource:
    """How to give a script another number of epochs. With neither field, it is given to `fit` itself."""

    constant: str | None = None
    flag: ScriptFlag | None = None


class _Code:
    """The trees of a script and its modules, with the way up from each node."""

    def __init__(self, files: Mapping[str, list[ast.Module]]) -> None:
        self.trees = [tree for trees in files.values() for tree in trees]
        self.nodes = [node for tree in self.trees for node in ast.walk(tree)]
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._files: dict[ast.AST, str] = {tree: name for name, trees in files.items() for tree in trees}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold this one, from the inside out."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def function_of(self, node: ast.AST) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        """Return the innermost function around a node, or None at the top level."""
        return next((one for one in self.around(node) if isinstance(one, _FUNCTIONS)), None)

    def file_of(self, node: ast.AST) -> str:
        """Return the name of the file that holds a node."""
        return self._files[list(self.around(node))[-1]]

    def position(self, node: ast.AST, line: str = "lineno") -> tuple[int, int]:
        """Return a node's cell, if it is in a notebook, and its line."""
        return self.trees.index(list(self.around(node))[-1]), getattr(node, line)  # type: ignore[arg-type]

    def calls_of(self, name: str) -> list[ast.Call]:
        """Return the calls of any function or method with this name."""
        return [node for node in self.nodes if isinstance(node, ast.Call) and _leaf(node.func) == name]


def find_epoch_source(files: Mapping[str, list[ast.Module]], script: str) -> EpochSource:
    """Return how to change the epochs of the `script` among these files. Raises BadInput if that would change more."""
    code = _Code(files)
    for node in code.nodes:
        is_lookup = isinstance(node, ast.Subscript | ast.Call) and _leaf(node) == "epochs"
        if is_lookup and ".params" in ast.unparse(node) and not _is_only_shown(code, node):
            raise BadInput(_dependence(code, node, "A callback reads the number of epochs"))
    given = [(call, value) for call in code.calls_of("fit") if (value := _epochs_given(call)) is not None]
    if not given:
        if any(keyword.arg is None for call in code.calls_of("fit") for keyword in call.keywords):
            raise BadInput(
                f"The script passes fit its options by **, so its epochs cannot be followed. {_START_ANEW}"
            )
        return EpochSource()
    sources = {_source_for(code, Constants(files[script]), script, call, value) for call, value in given}
    if len(sources) > 1:
        raise BadInput(
            f"The script has several fit calls, which take their epochs from different places. {_START_ANEW}"
        )
    return sources.pop()


def _epochs_given(call: ast.Call) -> ast.expr | None:
    """Return the expression that a call of `fit` passes as its epochs."""
    named = [keyword.value for keyword in call.keywords if keyword.arg == "epochs"]
    return next(iter(named or call.args[_PLACE_OF_EPOCHS:]), None)


def _source_for(
    code: _Code, constants: Constants, script: str, call: ast.Call, value: ast.expr
) -> EpochSource:
    """Follow one fit call's epochs back, and raise BadInput if anything else that trains depends on them."""
    flags = find_flags(code.trees)
    chain: list[ast.expr] = []
    source = EpochSource()
    link: ast.expr | None = value
    while link is not None and link not in chain:
        chain.append(link)
        name = _leaf(link)
        if isinstance(link, ast.Attribute) and name in flags:
            source = EpochSource(flag=flags[name])
            break
        earlier = _value_of(code, link) if isinstance(link, ast.Name) else None
        dotted = ast.unparse(link).replace("['", ".").replace("']", "")
        target = constants.resolve(dotted) if name and code.file_of(link) == script else None
        is_the_constant = target and (earlier is None or earlier is constants.values[target])
        if target and is_the_constant and isinstance(constants.values[target], ast.Constant):
            source = EpochSource() if constants.assigned_again(target) else EpochSource(constant=target)
            break
        link = earlier
    parts = {part for link in chain for part in ast.walk(link)}
    # In `epochs=warm_up + main`, each part shapes the number. In `args.epochs`, only the last name does.
    names = {
        name
        for link in chain
        for name in ([_leaf(link)] if _leaf(link) else map(_leaf, _loads(link)))
        if name
    }
    passed_on = {_epochs_given(other) for other in code.calls_of("fit")}
    for node in (node for tree in code.trees for node in _loads(tree)):
        if _leaf(node) not in names or node in parts or node in passed_on or _is_only_shown(code, node):
            continue
        if source == EpochSource() or not _follows_training(code, node, [call, *chain]):
            raise BadInput(_dependence(code, node, f"The script also uses {ast.unparse(node)}"))
    return source


def _value_of(code: _Code, name: ast.Name) -> ast.expr | None:
    """Return the one expression from which a variable or a parameter gets its value, or None if there is no such."""
    function = code.function_of(name)
    if function is not None:
        positional = [one.arg for one in function.args.args if one.arg != "self"]
        if name.id in (*positional, *(one.arg for one in function.args.kwonlyargs)):
            return _argument_for(code, function, positional, name.id)
    for scope in (function, None):
        assigned = [
            node.value
            for node in code.nodes
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and name.id in map(ast.unparse, getattr(node, "targets", None) or [node.target])  # type: ignore[union-attr]
            and code.function_of(node) is scope
        ]
        if assigned:
            return assigned[0] if len(assigned) == 1 else None
    return None


def _argument_for(
    code: _Code, function: ast.FunctionDef | ast.AsyncFunctionDef, positional: list[str], name: str
) -> ast.expr | None:
    """Return what a function's only call passes for a parameter, or else the parameter's default."""
    calls = code.calls_of(function.name)
    if len(calls) != 1:
        return None
    given = dict(zip(reversed(positional), reversed(function.args.defaults), strict=False))
    given |= dict(zip(positional, calls[0].args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in calls[0].keywords if keyword.arg}
    return given.get(name)


def _loads(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield each place in the code that reads a variable, an attribute or a key."""
    for node in ast.walk(tree):
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if (is_read or isinstance(node, ast.Call)) and _leaf(node):
            yield node


def _leaf(node: ast.AST) -> str | None:
    """Return `epochs` for `epochs`, `args.epochs`, `config["epochs"]` and `config.get("epochs")`."""
    match node:
        case (
            ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name)))
        ):
            return name
        case ast.Call(func=ast.Attribute(attr="get" | "getenv"), args=[ast.Constant(value=str(name)), *_]):
            return name
    return None


def _is_only_shown(code: _Code, node: ast.AST) -> bool:
    """Return whether a value is only printed or logged."""
    return any(isinstance(one, ast.Call) and _leaf(one.func) in _ONLY_SHOW for one in code.around(node))


def _follows_training(code: _Code, node: ast.AST, on_the_way: list[ast.expr]) -> bool:
    """Return whether a node runs only after the fit call. `on_the_way` holds that call and what is passed to it."""
    call = on_the_way[0]
    function = code.function_of(node)
    if function is code.function_of(call) and code.file_of(node) == code.file_of(call):
        return code.position(node) > code.position(call, "end_lineno")
    if function is not None:
        users = [one for one in code.nodes if isinstance(one, ast.Name) and one.id == function.name]
        others = [one for one in users if code.function_of(one) is not function]
        if others and all(code.function_of(one) is code.function_of(call) for one in others):
            return all(_follows_training(code, one, on_the_way) for one in others)
    # The function that trains is called from the same scope, earlier.
    trainer = code.function_of(call)
    callers = code.calls_of(trainer.name) if trainer else []
    return (
        len(callers) == 1
        and code.function_of(callers[0]) is function
        and (
            code.file_of(node) == code.file_of(callers[0])
            and code.position(node) > code.position(callers[0], "end_lineno")
        )
    )


def _dependence(code: _Code, node: ast.AST, finding: str) -> str:
    """Explain why the finished epochs might not be those of the longer script."""
    return (
        f"{finding} ({code.file_of(node)}, line {code.position(node)[1]}), as a schedule would. "
        f"So continuing might give a different result than running the script with more epochs. {_START_ANEW}"
    )
