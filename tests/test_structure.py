"""Rules that keep the source easy to find one's way in."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of every source file, by the name under which it is imported."""
    paths = [path for top in ("runner", "callbacks", "configs") for path in (ROOT / top).rglob("*.py")]
    names = (".".join(["macml", *path.relative_to(ROOT).with_suffix("").parts]) for path in paths)
    return {name: ast.parse(path.read_text()) for name, path in zip(names, paths, strict=True)}


def imported_names(name, tree):
    """All that a module imports, inside functions and for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name.split(".")[: -node.level] if node.level else []
            origin = ".".join(filter(None, [*package, node.module]))
            yield origin
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def test_no_imports_run_in_a_circle(modules):
    imports = {name: set(imported_names(name, tree)) & modules.keys() for name, tree in modules.items()}
    assert "macml.runner.codec.messages" in imports["macml.runner.codec.cells"]
    graphlib.TopologicalSorter(imports).prepare()  # It raises CycleError, which names the circle.


def test_no_two_classes_share_a_name(modules):
    places = collections.defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)
    assert places["Summary"] == ["macml.runner.summary"]
    repeated = {name: found for name, found in places.items() if len(found) > 1}
    assert not repeated
