"""`train` and `predict` for Python programs. A crash ends a worker, and never the caller."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from macml.runner import launch
from macml.runner.api.prediction import BATCH_SIZE, predict_to_file
from macml.runner.errors import BadInput, RunFailed
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.config_job import job_from_overrides
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records.run_folder import story_of
from macml.runner.records.story import Summary

Overrides = Sequence[str] | Mapping[str, Any]


def train(overrides: Overrides = (), *, config_dir: str | None = None) -> Summary:
    """Run `macml-train` with these overrides, such as `["train.epochs=3"]` or `["resume=RUN_DIR"]`.

    Raises:
        BadInput: Where the command would exit 2.
        RunFailed: Where it would exit 1.
        KeyboardInterrupt: After an interrupt, once the checkpoint is saved.
    """
    items = as_list(overrides)
    resumed = [item for item in items if item.startswith("resume=")]
    if not resumed:
        return finished(launch.run(*job_from_overrides(items, config_dir)))
    folder = existing_path("resume", resumed[0].removeprefix("resume="))
    return finished(resume(folder, [item for item in items if item not in resumed]))


def resume(folder: Path, overrides: list[str]) -> Summary:
    """Go on with a stored run, however it ended."""
    # allow_changed_model holds for one resume, and not for every later edit.
    job = with_overrides(launch.stored_job(folder), ["checkpoint.allow_changed_model=false", *overrides])
    return launch.run(job, folder, resume=True)


def predict(
    run: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    batch_size: int = BATCH_SIZE,
    overrides: Overrides = (),
) -> Summary:
    """Run `macml-predict`. It raises as `train` does. For data in memory, use `Predictor`."""
    return finished(predict_to_file(run, input, output, batch_size=batch_size, overrides=as_list(overrides)))


def as_list(overrides: Overrides) -> list[str]:
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Mapping):
        return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]
    return list(overrides)


def finished(summary: Summary) -> Summary:
    """The summary of a run that finished, or the exception for one that did not."""
    if summary.status == "interrupted":
        raise KeyboardInterrupt
    if summary.exit_status == 2:
        raise BadInput(summary.cause)
    if summary.status != "finished":
        ended = story_of(Path(summary.folder)).ended
        raise RunFailed(f"{summary.cause}\n\n{ended.traceback if ended else ''}".strip(), summary)
    return summary
