"""The user's code that a saved model needs, found without running any of it."""

from __future__ import annotations

import ast
import json
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macml.runner.records.job import Job
from macml.runner.records.secrets import Secrets
from macml.runner.records.trained_run import own_modules

_SCRIPT_MODULE = "script_layers"
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


@dataclass
class OwnCode:
    """The user's code that a logged model needs, and what of it cannot be carried."""

    imports: list[str] = field(default_factory=list)
    """The modules to import before the model is loaded."""
    carried: dict[str, tuple[Path, bytes]] = field(default_factory=dict)
    """Each module's path from the project's folder, and its source."""
    secret: list[str] = field(default_factory=list)
    """The modules that are left out because they hold a secret."""
    libraries: set[str] = field(default_factory=set)
    """What all of them import from outside the project."""
    undefined: list[str] = field(default_factory=list)
    """The layers and functions whose source cannot be carried."""

    @property
    def sentences(self) -> list[str]:
        """Return the sentences that tell the user which code the logged model carries, and which it does not."""
        told = []
        if self.carried:
            told.append(
                f"The logged model carries your code: {', '.join(str(path) for path, _ in self.carried.values())}."
            )
        if self.secret:
            told.append(
                f"The logged model does not carry {', '.join(self.secret)}, which holds a secret. Move that into "
                "an environment variable, and log the run again with log=RUN_DIR."
            )
        if self.undefined:
            told.append(
                f"The logged model does not carry {', '.join(self.undefined)}. Define that in a module of its own, "
                "or load the model inside a keras.utils.custom_object_scope."
            )
        return told


def own_code(job: Job, model_file: Path) -> OwnCode:
    """Find the user's modules that a saved model's custom layers need, and the libraries that those import."""
    with zipfile.ZipFile(model_file) as archive:
        objects = set(_foreign_objects(json.loads(archive.read("config.json"))))
    code = OwnCode()
    secrets = Secrets.of_job(job)
    if not objects:
        return code
    script = Path(job.arguments["script"]) if "script" in job.arguments else None
    roots = [*([script.parent] if script else []), Path(job.directory)]
    modules = {module for module, _ in objects if module}
    code.imports = sorted(modules | set(own_modules(job.arguments) if job.kind.from_config else ()))
    pending = list(code.imports)

    def take(name: str, path: Path, source: bytes) -> None:
        """Carry a module unless it holds a secret, and queue the modules that it imports."""
        if secrets.are_in_code(source.decode(errors="replace")):
            code.secret.append(name)
        else:
            code.carried[name] = path, source
        pending.extend(_imported(ast.parse(source), ".".join(path.parent.parts)))

    if not job.kind.from_config and (nameless := sorted(name for module, name in objects if not module)):
        source, code.undefined = _definitions(script, nameless)
        if source:
            code.imports.append(_SCRIPT_MODULE)
            take(_SCRIPT_MODULE, Path(f"{_SCRIPT_MODULE}.py"), source.encode())
    seen = {_SCRIPT_MODULE}
    while pending:
        if (name := pending.pop()) in seen or not name:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        if found := _source_file(name, roots):
            take(name, found[1], (found[0] / found[1]).read_bytes())
        elif "." not in name and name not in sys.stdlib_module_names:
            code.libraries.add(name)
    return code


def _foreign_objects(node: Any) -> Iterator[tuple[str | None, str]]:
    """Yield the module and the name of each object in a model's config that is not Keras's.

    A script's own have no module.
    """
    if isinstance(node, dict) and "module" in node and "class_name" in node:
        module = node["module"]
        name = node["config" if node["class_name"] == "function" else "class_name"]
        if (module or "").partition(".")[0] != "keras":
            yield None if module in ("builtins", "__main__") else module, str(name).rpartition(">")[2]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _foreign_objects(child)


def _source_file(module: str, roots: Sequence[Path]) -> tuple[Path, Path] | None:
    """Return the root folder that holds a module's source and its path from there, or None."""
    stem = Path(*module.split("."))
    paths = (stem / "__init__.py", stem.with_suffix(".py"))
    return next(((root, path) for root in roots for path in paths if (root / path).is_file()), None)


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that a module's syntax tree imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*above, node.module]))
            yield from (f"{base}.{alias.name}" for alias in node.names)  # Each may be a module too.


def _definitions(script: Path | None, wanted: list[str]) -> tuple[str, list[str]]:
    """Return the source of just the `wanted` definitions of a script with the names that they use, and those
    that it lacks.

    Importing the script would train again. Only imports, definitions and literal constants can be taken.
    """
    if script is None or script.suffix != ".py" or not script.is_file():
        return "", wanted
    body = ast.parse(script.read_bytes()).body
    needed = set(wanted)
    taken: list[ast.stmt] = []
    while more := [node for node in body if node not in taken and _bound_by(node) & needed]:
        if not all(map(_runs_nothing, more)):
            return "", wanted
        taken += more
        needed |= {name for node in more for name in _globals_of(node)}
    defined = {name for node in taken for name in _bound_by(node)}
    kept = [node for node in body if node in taken or getattr(node, "module", None) == "__future__"]
    source = "\n\n".join(map(ast.unparse, kept)) + "\n"
    return source if taken else "", [name for name in wanted if name not in defined]


def _bound_by(node: ast.stmt) -> set[str]:
    """Return the names that a statement defines, imports or assigns."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    return {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }


def _globals_of(node: ast.stmt) -> set[str]:
    """Return the names that a statement uses without binding them itself."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    local = {part.arg for part in parts if isinstance(part, ast.arg)}
    return (
        {name.id for name in names} - local - {name.id for name in names if isinstance(name.ctx, ast.Store)}
    )


def _runs_nothing(node: ast.stmt) -> bool:
    """Return whether a statement is only an import, a definition, or an assignment with no call."""
    is_constant = isinstance(node, ast.Assign | ast.AnnAssign) and not any(
        isinstance(part, ast.Call) for part in ast.walk(node)
    )
    return is_constant or isinstance(node, (*_DEFINITIONS, ast.Import, ast.ImportFrom))
