"""Predicts into a file, and goes on where a killed prediction stopped."""

from __future__ import annotations

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

from macml.runner import launch
from macml.runner.errors import BadInput
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.prediction_job import prediction_job
from macml.runner.records import file_names
from macml.runner.records.files import cache_home
from macml.runner.records.job import ENTRIES, Job
from macml.runner.records.run_folder import (
    holds_a_run,
    holds_unfinished,
    locked,
    stored_job,
)
from macml.runner.summary import Summary

BATCH_SIZE = 128
_OUTPUT_SUFFIXES = (".csv", ".npy")


def predict_to_file(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    batch_size: int = BATCH_SIZE,
    overrides: list[str],
    folder: Path | None = None,
    view: launch.View | None = None,
) -> Summary:
    """Run a job that writes a trained run's predictions for `source` to `output`, and return its summary.

    The same call goes on from where a killed one stopped.
    """
    if batch_size < 1:
        raise BadInput(f"batch_size must be 1 or more, not {batch_size}.")
    source = existing_path("input", os.fspath(source))
    output = Path(output).expanduser().absolute()
    _check_output(output, source)
    job = prediction_job(
        "predict", run, overrides, input=str(source), output=str(output), batch_size=batch_size
    )
    folder = folder or _folder_for(job)
    resume = holds_unfinished(folder, job, job.arguments)
    if holds_a_run(folder) and not resume:
        _remove_earlier_prediction(folder)
    summary = launch.run(job, folder, resume=resume, view=view or replace(launch.View(), summary=False))
    if summary.status == "finished":
        (folder / file_names.PARTIAL_OUTPUT).unlink(missing_ok=True)
    return summary


def _check_output(output: Path, source: Path) -> None:
    """Create the output's folder, and raise BadInput unless it is a writable .csv or .npy file that is not the input."""
    if output.suffix.lower() not in _OUTPUT_SUFFIXES or output.is_dir():
        raise BadInput(f"output must name a .csv or an .npy file, not {output}.")
    if output.exists() and output.samefile(source):
        raise BadInput(f"output={output} would overwrite the input. Choose another name.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"The folder of output={output} cannot be made: {error.strerror}.") from None
    if not os.access(output.parent, os.W_OK):
        raise BadInput(f"{output.parent} cannot be written to. Choose another output.")


def _folder_for(job: Job) -> Path:
    """Return the folder for a prediction's logs: under the trained run, or in the cache if that is read-only."""
    run = Path(job.arguments["run"])
    output = Path(job.arguments["output"])
    key = hashlib.sha256(os.fsencode(f"{run}\n{output}")).hexdigest()[:8]
    # An export is for handing on, and a log may quote the input.
    parent = run if os.access(run, os.W_OK) and holds_a_run(run) else cache_home()
    return parent / file_names.PREDICTIONS / f"{output.stem[:50]}-{key}"


def _remove_earlier_prediction(folder: Path) -> None:
    """Delete the job files of an earlier prediction in `folder`, or raise BadInput if it holds a training run."""
    if stored_job(folder).kind is not ENTRIES["predict"]:
        raise BadInput(f"{folder} holds a training run. Choose another hydra.run.dir.")
    with locked(folder):
        for name in (file_names.CHECKPOINTS, file_names.LOGS):
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in (file_names.EVENTS, file_names.SUMMARY, file_names.PARTIAL_OUTPUT, file_names.JOB):
            (folder / name).unlink(missing_ok=True)
