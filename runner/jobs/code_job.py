"""The job for the user's own code: a script, or a function."""

from __future__ import annotations

import json
import secrets
import sys
import time
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records.job import Job, code_trait
from macml.runner.records.stored_source import is_notebook

_KEEP = "train.keep="
_TRAITS = ("family", "model", "optimizer", "data", "batch_size")


def code_job(entry: str, arguments: dict[str, Any], name: str, code: bytes, overrides: list[str]) -> Job:
    """Build the job for the user's code. Remedies are remembered by `code`, which is all that is known of it."""
    seeds = [item.removeprefix("seed=") for item in overrides if item.startswith("seed=")]
    if seeds and not (seeds[-1].isdecimal() and int(seeds[-1]) < 2**32):
        raise BadInput(f"seed must be from 0 to 4294967295, not {seeds[-1]}.")
    seed = int(seeds[-1]) if seeds else secrets.randbelow(2**31)
    traits = dict.fromkeys(_TRAITS, code_trait(name, code, arguments.get("argv")))
    job = Job(entry, {**arguments, "seed": seed}, name, traits=traits)
    return with_overrides(job, [item for item in overrides if not item.startswith("seed=")])


def script_job(command: list[str], overrides: list[str], is_module: bool = False) -> Job:
    """Build the job that runs a script, a notebook or a module with its arguments. Raises BadInput."""
    script = _file_of_module(command[0]) if is_module else existing_path("The script", command[0])
    if not script.is_file():
        raise BadInput(f"{script} is a folder. Name a Python file or a notebook, or run a package with -m.")
    return job_for_code(script, script.read_bytes(), command, overrides, is_module)


def job_for_code(script: Path, code: bytes, command: list[str], overrides: list[str], is_module: bool) -> Job:
    """Build the job for the version of a script that has this `code`."""
    typed, *argv = command
    if is_notebook(script):
        _check_notebook(script, code)
    arguments = {"script": str(script), "as_typed": typed, "argv": argv} | (
        {"module": typed} if is_module else {}
    )
    name = typed if is_module else script.name
    for item in overrides:
        if item.startswith(_KEEP):
            arguments["keep"] = checked_keep(item.removeprefix(_KEEP))
    overrides = [item for item in overrides if not item.startswith(_KEEP)]
    return code_job("script", arguments, name, code, overrides)


def job_to_go_on(stored: Job, asked: Job, overrides: list[str]) -> Job:
    """Return a script's stored job with what a new `macml-run` command sets. `asked` is that command's own job."""
    arguments = dict(stored.arguments)
    settings = [
        "checkpoint.allow_changed_model=false"
    ]  # It holds for one command, and not for every later edit.
    for item in overrides:
        if item.startswith("seed="):
            arguments["seed"] = asked.arguments["seed"]
        elif item.startswith(_KEEP):
            arguments["keep"] = asked.arguments["keep"]
        else:
            settings.append(item)
    return with_overrides(replace(stored, arguments=arguments, traits=asked.traits), settings)


def checked_keep(value: str) -> str:
    """Return a value of `train.keep`, or raise BadInput if it is neither of the two."""
    if value not in ("best", "last"):
        raise BadInput(f"train.keep cannot be {value}. It takes one value, best or last.")
    return value


def _file_of_module(name: str) -> Path:
    """Find the file that `python -m` would run, without importing it or the packages that hold it."""
    spec = None
    places = [str(Path.cwd()), *sys.path]
    for part in name.split("."):
        spec = PathFinder.find_spec(part, places)
        places = list((spec and spec.submodule_search_locations) or ())
    spec = PathFinder.find_spec("__main__", places) if places else spec
    if spec is None or spec.origin is None:
        raise BadInput(f"There is no module {name} to run, in {Path.cwd()} or installed.")
    return Path(spec.origin)


def _check_notebook(path: Path, content: bytes) -> None:
    """Raise BadInput unless the content is a notebook with some code in it."""
    try:
        if any(
            cell["cell_type"] == "code" and "".join(cell["source"]) for cell in json.loads(content)["cells"]
        ):
            return
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(
            f"{path} cannot be read as a notebook. Open it in Jupyter, and save it again."
        ) from None
    raise BadInput(f"{path} has no cell of code.")


def new_folder() -> Path:
    """Return a fresh path for a script's run. It is not under `outputs`, as a config's is, since scripts clear that."""
    return Path("macml-runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}").absolute()
