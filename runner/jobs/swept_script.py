"""What each name of `macml-run --sweep` means in a script, read from its source, and the job for a set of values."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import job_for_code
from macml.runner.policy.constants import Constants
from macml.runner.records.job import Job

BUILT_IN = ("learning_rate", "batch_size", "epochs")
_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_RUNS_ITS_BODY = re.compile(r"\A\s*%%(time|capture)\b.*")
_OF_KERAS_FIT = {
    "epochs",
    "validation_data",
    "validation_split",
    "callbacks",
    "steps_per_epoch",
    "batch_size",
}
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)
_MOST_LISTED = 30


class SweptScript:
    """One version of a script, and what each swept name means in it."""

    def __init__(
        self, path: Path, code: bytes, command: list[str], is_module: bool, names: Collection[str]
    ) -> None:
        """`code` is the version that the trials run. Raises BadInput for a name that would not reach it."""
        self._job = job_for_code(path, code, command, [], is_module)
        self.name = self._job.name
        self._trees = parse_script(path, code)
        self._constants = Constants(self._trees)
        self._placeholders = [name for word in command[1:] for name in _PLACEHOLDER.findall(word)]
        self._targets = {name: self._constant_for(name) for name in names if name not in self._placeholders}

    def _constant_for(self, name: str) -> str | None:
        """None for a name that acts at `compile` or `fit`."""
        constants, found = self._constants, self._constants.resolve(name)
        if lines := constants.assigned_again(name):
            where = "" if len(self._trees) > 1 else f" (lines {', '.join(map(str, sorted(lines)))})"
            raise BadInput(
                f"--sweep {name}: {self.name} assigns it more than once{where}, so a later value would replace "
                f"the swept one. Give each its own name. {self._choices(name)}"
            )
        # `epochs = range(...)` is the axis of a plot.
        is_an_axis = (
            found
            and name in BUILT_IN
            and re.match(r"(\w+[.(])?a?range\(", ast.unparse(constants.values[found]))
        )
        if found and not is_an_axis:
            return found
        if name not in BUILT_IN:
            raise BadInput(
                f"--sweep {name}: {self.name} has no such constant.{self._hint(name)} {self._choices(name)}"
            )
        if self._calls("GradientTape") and not (self._calls("fit") or self._calls("compile")):
            raise BadInput(
                f"--sweep {name} acts at compile and fit, and {self.name} trains in a loop of its own. "
                f"Give the value a name at its top. {self._choices(name)}"
            )
        return None

    def _hint(self, name: str) -> str:
        """Return advice for an unknown name: the script's flag of that name, or a close spelling."""
        flags = {
            str(getattr(given, "value", "")) for call in self._calls("add_argument") for given in call.args
        }
        if flag := next((flag for flag in flags if flag.lstrip("-").replace("-", "_") == name), None):
            return f" To pass it as an argument, add {flag} '{{{name}}}' after the script."
        return suggestion(name, [*self._placeholders, *self._constants.literals, *BUILT_IN], listed=0)

    def _choices(self, refused: str) -> str:
        """Return a sentence that lists the names that can be swept, other than the refused one."""
        built_in = [name for name in BUILT_IN if not self._constants.assigned_again(name)]
        names = dict.fromkeys([*self._placeholders, *self._constants.literals[:_MOST_LISTED], *built_in])
        return f"These would do: {', '.join(name for name in names if name != refused)}."

    def _calls(self, name: str) -> list[ast.Call]:
        """Return the script's calls of a function or method with this name."""
        return [call for tree in self._trees for call in _calls_in(tree, name)]

    @property
    def sets_its_own_seed(self) -> bool:
        """Return whether the script calls `set_random_seed`."""
        return bool(self._calls("set_random_seed"))

    def has_variable(self, name: str) -> bool:
        """Return whether the script assigns this top-level name."""
        return self._constants.is_bound(name)

    @property
    def makes_several_fit_calls(self) -> bool:
        """As far as its source shows. Other libraries have a `fit` too, with other keywords."""
        fits = [call for call in self._calls("fit") if _OF_KERAS_FIT & {word.arg for word in call.keywords}]
        nodes = [node for tree in self._trees for node in ast.walk(tree)]
        in_loops = {call for node in nodes if isinstance(node, _LOOPS) for call in _calls_in(node, "fit")}
        in_branches = {
            call
            for node in nodes
            if isinstance(node, ast.If) and node.orelse
            for call in _calls_in(node, "fit")
        }
        return len(set(fits) - in_branches) > 1 or not in_loops.isdisjoint(fits)

    def is_argument(self, name: str) -> bool:
        """Return whether a swept name is filled into the script's arguments."""
        return name in self._placeholders

    def takes_text(self, name: str) -> bool:
        """Return whether the script gets a swept name as text: in an argument, or in place of a string."""
        target = self._targets.get(name)
        return self.is_argument(name) or (target is not None and _is_text(self._constants.values[target]))

    def job(
        self, values: Mapping[str, Any], seed: int, objective: str | None, spellings: Mapping[str, str]
    ) -> Job:
        """Return the job of one trial. `spellings` are those of its `values` that the script gets as they were typed."""
        given = {**values, **spellings}
        argv = [
            _PLACEHOLDER.sub(lambda found: _as_text(given.get(found[1], found[0])), word)
            for word in self._job.arguments["argv"]
        ]
        targets = {name: target for name, target in self._targets.items() if name in values}
        arguments = self._job.arguments | {
            "argv": argv,
            "seed": seed,
            "objective": objective,
            "swept": dict(values),
            "constants": {
                target: _as_source(given[name], self._constants.values[target])
                for name, target in targets.items()
                if target is not None
            },
            "built_in": {
                name: _checked(name, values[name]) for name, target in targets.items() if target is None
            },
        }
        # A remedy for the model's code serves all its sizes. A word, such as "lstm", may choose other code.
        words = {name: value for name, value in values.items() if isinstance(value, str | bool)}
        family, whole = (
            f"{self._job.traits['family']}:{_digest(json.dumps(part))}" for part in (words, values)
        )
        traits = dict.fromkeys(self._job.traits, whole) | {"family": family, "optimizer": family}
        return replace(self._job, arguments=arguments, traits=traits)


def code_digest(path: Path, code: bytes) -> str:
    """Return a digest of a script's code, which ignores comments and a notebook's outputs."""
    return _digest("".join(map(ast.unparse, parse_script(path, code))))


def _digest(text: str) -> str:
    """Return a short hash of a text."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def parse_script(path: Path, code: bytes) -> list[ast.Module]:
    """Return the tree of a Python file, or one for each code cell of a notebook. Raises BadInput."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The run itself gives them.
        try:
            if path.suffix.lower() != ".ipynb":
                return [ast.parse(code, str(path))]
            from IPython.core.inputtransformer2 import TransformerManager

            cells = [cell for cell in json.loads(code)["cells"] if cell["cell_type"] == "code"]
            sources = (_RUNS_ITS_BODY.sub("", "".join(cell["source"])) for cell in cells)
            return [ast.parse(TransformerManager().transform_cell(source)) for source in sources]
        except (SyntaxError, ValueError, RecursionError) as error:
            raise BadInput(f"{path} cannot be read as Python: {error}.") from None


def _calls_in(node: ast.AST, name: str) -> Iterator[ast.Call]:
    """Yield each call under a node of a function or method with this name."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", getattr(call.func, "id", None)) == name:
            yield call


def _as_text(value: Any) -> str:
    """Return a value as an argument of the script, with a list or a dict as JSON."""
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else str(value)


def _is_text(value: ast.expr) -> bool:
    """Return whether an expression is a string or an f-string."""
    return isinstance(value, ast.JoinedStr) or isinstance(getattr(value, "value", None), str)


def _as_source(value: Any, original: ast.expr) -> str:
    """What someone would type in place of `original`. Hydra's grammar has no tuple, and no `None`."""
    is_text = _is_text(original)
    if isinstance(value, str) and (value == "None" or not is_text):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
    elif is_text and isinstance(value, int | float):
        value = str(value)
    if isinstance(value, list) and isinstance(original, ast.Tuple):
        value = tuple(value)
    return (
        f"float({str(value)!r})"
        if isinstance(value, float) and not abs(value) < float("inf")
        else repr(value)
    )


def _checked(name: str, value: Any) -> Any:
    """Return the value of a built-in name, or raise BadInput if it is of the wrong type or out of range."""
    kinds = (int, float) if name == "learning_rate" else (int,)
    if type(value) not in kinds or not (value > 0 or (value == 0 and name == "learning_rate")):
        wanted = "a number from 0 up" if name == "learning_rate" else "a whole number from 1 up"
        raise BadInput(f"--sweep {name} must be {wanted}, not {value}.")
    return value
