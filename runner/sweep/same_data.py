"""Trials are ranked together, so those that name the same data must have seen the same data."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from macml.callbacks.events import DataLoaded
from macml.configs.supervision import Mlflow
from macml.runner import launch
from macml.runner.errors import BadInput
from macml.runner.records.job import Job, Settings
from macml.runner.records.ranking import Sweep
from macml.runner.records.run_folder import read_events, stored_job


@dataclass(frozen=True)
class _Load:
    """The data that one trial has loaded."""

    trial: str
    job: Job
    data: DataLoaded


def check_unchanged(sweep: Sweep, folder: Path) -> None:
    """Load the data of earlier trials again. Raises BadInput if it is no longer what they saw."""
    # Where the trials disagree already, the source may draw at random, and no load can settle it.
    agreed = [alike[0] for alike in _alike(sweep, folder) if _agree(alike)]
    sources = {json.dumps(one.job.arguments["data"] | {"fold": None}, sort_keys=True): one for one in agreed}
    if not (loads := list(sources.values())):
        return
    settings = Settings(device="cpu", mlflow=Mlflow(enabled=False))
    configs = [one.job.arguments for one in loads]
    job = Job("fingerprints", {"configs": configs}, "the sweep's data", settings, loads[0].job.directory)
    with tempfile.TemporaryDirectory(prefix="macml-data-") as scratch:
        summary = launch.run(job, Path(scratch), view=launch.View(sentences=False, summary=False))
        loaded = [event for event in read_events(Path(scratch)) if isinstance(event, DataLoaded)]
    if summary.status == "interrupted":
        raise KeyboardInterrupt
    # Data that does not load here is for the trials to report, since they may run on other machines.
    for before, now in zip(loads, loaded, strict=False):
        if now.fingerprint != before.data.fingerprint:
            raise BadInput(
                f"The data ({now.name}) has changed since trial {before.trial} ran, so new trials cannot be "
                "ranked with the old. Put the data back as it was, or start a new sweep."
            )


def disagreement(sweep: Sweep, folder: Path) -> str | None:
    """Return a warning if the data changed while the sweep ran."""
    for first, *others in _alike(sweep, folder):
        for other in others:
            if not _agree([first, other]):
                return (
                    f"Trials {first.trial} and {other.trial} name the same data but saw different data, so the "
                    "ranking does not compare like with like."
                )
    return None


def _agree(loads: list[_Load]) -> bool:
    """Return whether these trials have all seen the same data."""
    return len({one.data.fingerprint for one in loads}) == 1


def _alike(sweep: Sweep, folder: Path) -> list[list[_Load]]:
    """Group the trials that have loaded data by all that the loading depends on."""
    groups = defaultdict(list)
    for trial in sweep.trials:
        loads = [event for event in read_events(folder / trial.folder) if isinstance(event, DataLoaded)]
        try:
            job = stored_job(folder / trial.folder) if loads else None
        except BadInput:  # A damaged job costs only its own trial.
            continue
        if job is not None:
            config = job.arguments
            key = json.dumps([config["data"], config["seed"], config["train"]["batch_size"]], sort_keys=True)
            groups[key].append(_Load(trial.folder, job, loads[-1]))
    return list(groups.values())
