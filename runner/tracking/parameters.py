"""The parameters by which runs are compared: a config's keys, or a script's arguments and its fit call's settings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from macml.runner.records.job import Job
from macml.runner.records.secrets import Secrets, flatten
from macml.runner.records.story import Story

_OPTION = re.compile(r"--?([^\W\d][\w.-]*)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([^\W\d][\w./-]*)=(.*)", re.DOTALL)
# The seed of the user's code only stands in where that code sets none.
_NOT_PARAMETERS = ("argv", "as_typed", "seed")


def parameters(job: Job, story: Story) -> dict[str, Any]:
    """Return a run's parameters for MLflow, flat and without secrets.

    Those of a script's fit call are known once the run has finished, and have a config's names.
    """
    hide = Secrets.of_job(job).hide
    if job.kind.from_config:
        return flatten(hide(job.arguments))
    found = {name: value for name, value in job.arguments.items() if name not in _NOT_PARAMETERS}
    if story.status == "finished" and (fit := story.fits.get(story.scored_fit)) and fit.resumable:
        settings = {
            "optimizer": fit.optimizer,
            "optimizer.learning_rate": fit.learning_rate and float(f"{fit.learning_rate:.6g}"),
            "train.batch_size": fit.batch_size,
            "train.epochs": fit.epochs,
        }
        found |= {name: value for name, value in settings.items() if value is not None}
    return flatten(hide(found | of_command_line(hide(job.arguments.get("argv", [])))))


def of_command_line(argv: Sequence[str]) -> dict[str, str]:
    """Parse a script's arguments into named values.

    `--lr 0.1`, `--lr=0.1` and `lr=0.1` are all `lr`, a bare flag is `true`, and the rest are numbered.
    """
    values: dict[str, list[str]] = {}
    option = None
    unnamed = 0
    for item in argv:
        if named := _OPTION.fullmatch(item) or (
            (option is None or values[option]) and _ASSIGNMENT.fullmatch(item)
        ):
            values.setdefault(named[1], []).extend([] if named[2] is None else [named[2]])
            option = named[1] if named[2] is None else None
        elif item == "--":
            option = None
        elif option is not None:
            values[option].append(item)
        else:
            unnamed += 1
            values[f"argument_{unnamed}"] = [item]
    return {name: " ".join(each) if each else "true" for name, each in values.items()}
