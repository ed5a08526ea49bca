"""What a user's editor, `help()` and `dir()` show of the two public packages, and the examples shown there."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

import macml.callbacks
import macml.runner
from harness import TESTS, command

PROJECT = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
RUNNER_NAMES = [name for name in macml.runner.__all__ if name != "__version__"]
NEEDS_NO_TENSORFLOW = ["BadInput"]


def python(program, cwd=None):
    done = subprocess.run([sys.executable, "-c", program], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def names_for_type_checkers(package):
    """The module from which the package's `if TYPE_CHECKING` block imports each name."""
    (block,) = [node for node in ast.parse(inspect.getsource(package)).body if isinstance(node, ast.If)]
    return {alias.name: node.module for node in block.body for alias in node.names}


def definition(package, name):
    """A public name's definition, read from the source since importing a callback starts TensorFlow."""
    if package is macml.runner:
        path = inspect.getsourcefile(getattr(package, name))
    else:
        path = importlib.util.find_spec(names_for_type_checkers(package)[name]).origin
    body = ast.parse(Path(path).read_text()).body
    return [node for node in body if getattr(node, "name", None) == name][-1]


def example(package, name):
    docstring = ast.get_docstring(definition(package, name))
    (program,) = re.findall(r"Example:\s+```python\n(.*?)```", docstring, re.DOTALL)
    return program


def test_help_and_dir_show_the_real_functions_without_loading_tensorflow():
    shown = python(
        "import pydoc, sys, macml.runner\n"
        "print(dir(macml.runner), pydoc.render_doc(macml.runner, renderer=pydoc.plaintext))\n"
        "assert not {'tensorflow', 'keras', 'mlflow'} & sys.modules.keys()"
    )
    listed, _, page = shown.partition("]")
    assert set(macml.runner.__all__) <= set(ast.literal_eval(listed + "]"))
    assert "train(overrides: 'Overrides' = (), *, config_dir: 'str | None' = None) -> 'Summary'" in page
    assert [name for name in RUNNER_NAMES if not re.search(rf"\n    (class )?{name}\(", page)] == []


@pytest.mark.parametrize("package", [macml.runner, macml.callbacks], ids=lambda package: package.__name__)
def test_type_checkers_and_python_find_each_name_in_the_same_module(package):
    at_run_time = {name: f"{package.__name__}.{module}" for name, module in package._MODULE_OF.items()}
    assert names_for_type_checkers(package) == at_run_time
    assert [name for name in dir(package) if not name.startswith("_")] == sorted(
        name for name in at_run_time if not name.startswith("_")
    )
    assert sorted(package.__all__) == sorted(at_run_time)


@pytest.mark.parametrize(
    ("package", "name"),
    [(macml.runner, name) for name in RUNNER_NAMES]
    + [(macml.callbacks, name) for name in macml.callbacks.__all__],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_every_argument_of_a_public_name_is_documented(package, name):
    node = definition(package, name)
    docstring = ast.get_docstring(node)
    if isinstance(node, ast.FunctionDef):
        assert "\nReturns:\n" in docstring and "\nRaises:\n" in docstring
        parameters = [one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)]
    else:
        constructors = [part.args for part in node.body if getattr(part, "name", None) == "__init__"]
        parameters = [one.arg for each in constructors for one in ast.walk(each) if isinstance(one, ast.arg)]
        parameters += [part.target.id for part in node.body if isinstance(part, ast.AnnAssign)]
    documented = re.findall(r"^    \**(\w+): ", docstring, re.MULTILINE)
    assert set(parameters) - {"self"} <= set(documented)
    assert "assert " in example(package, name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[] if name in NEEDS_NO_TENSORFLOW else [pytest.mark.tensorflow, pytest.mark.full]
        )
        for name in RUNNER_NAMES
    ],
)
def test_the_runners_examples_work(name, tmp_path):
    python(example(macml.runner, name), cwd=tmp_path)


@pytest.mark.tensorflow
def test_the_callbacks_examples_work(tmp_path):
    programs = [example(macml.callbacks, name) for name in macml.callbacks.__all__]
    python(f"for program in {programs!r}: exec(program, {{}})", cwd=tmp_path)


def test_the_package_knows_its_version():
    assert macml.runner.__version__ == PROJECT["version"]


@pytest.mark.parametrize("name", PROJECT["scripts"])
def test_every_command_prints_the_version(name):
    printed = subprocess.check_output([command(name), "--version"], text=True)
    assert printed == f"{name} {PROJECT['version']}\n"
