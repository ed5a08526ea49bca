"""Finds and deletes what finished runs and sweeps no longer need.

Only files that macml has written are named, one by one, and never a whole folder. A run is cleaned only if it has
finished and no process holds it, and the plan is made again under its lock before anything is deleted. Each deletion
stands alone, so an interrupt leaves a folder that the same command finishes cleaning. No link is followed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.records import checkpoint_files, file_names, standing
from macml.runner.records.catalog import is_live
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import locked, our_file, shared_folder, stored_job, story_of
from macml.runner.records.story import Story
from macml.runner.records.sweep_folder import holds_a_sweep, stored_sweep, summaries
from macml.runner.tracking.mlflow.logged_copies import LoggedCopy, LoggedModels, StoreUnreadable

_OF_THE_MODEL = (file_names.MODEL, file_names.WEIGHTS, file_names.DEFINITIONS, file_names.TRIED_BATCH)
_CLOCK_SLACK_SECONDS = 2.0


@dataclass
class Cleanup:
    """What can be deleted of one run or trial."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    logged: list[LoggedCopy] = field(default_factory=list)
    loses_last_checkpoint: bool = False
    loses_model: bool = False
    kept_because: str | None = None
    """Why something stays that the user may have expected to go."""
    bytes: int = 0


def clean(folder: Path, models: LoggedModels, *, deletes: bool) -> Iterator[Cleanup]:
    """Yield what a run or each trial of a sweep no longer needs, having deleted it if `deletes` says so."""
    if is_live(folder):
        yield Cleanup(folder, kept_because="it is running")
        return
    try:
        with locked(folder) if deletes else contextlib.nullcontext():
            if holds_a_sweep(folder):
                yield from _clean_sweep(folder, models, deletes)
            else:
                yield _clean_run(folder, None, deletes)
    except (BadInput, OSError) as error:
        yield Cleanup(folder, kept_because=str(error))


def _clean_sweep(folder: Path, models: LoggedModels, deletes: bool) -> Iterator[Cleanup]:
    """Yield the cleanup of each trial of a sweep that has finished."""
    sweep = stored_sweep(folder)
    ranking = Ranking(sweep, summaries(folder, sweep))
    status = standing.status_of_sweep(folder, ranking, is_live=False)
    if ranking.has_work_left or ranking.best is None:
        yield Cleanup(folder, kept_because=f"it has not finished ({status})")
        return
    best = ranking.best.trials[0][0].digest
    for trial in sweep.trials:
        place = folder / trial.folder
        if not _lies_plainly_in(folder, place) or ".." in Path(trial.folder).parts:
            continue
        try:
            if is_live(place):
                raise BadInput("it is running")
            with locked(place) if deletes else contextlib.nullcontext():
                yield _clean_run(place, None if trial.digest == best else models, deletes)
        except (BadInput, OSError) as error:
            yield Cleanup(place, kept_because=str(error))


def _clean_run(folder: Path, models_if_lost: LoggedModels | None, deletes: bool) -> Cleanup:
    """Plan the cleanup of one run, and carry it out if asked. `models_if_lost` is given for a losing trial."""
    job = stored_job(folder)
    story = story_of(folder)
    cleanup = Cleanup(folder)
    has_ended = story.status == "finished" or (story.status == "pruned" and models_if_lost is not None)
    owner = shared_folder(job, folder)
    if not has_ended or (owner != folder and not deletes and is_live(owner)):
        cleanup.kept_because = f"it has not finished ({standing.status_of_run(story, is_live=has_ended)})"
        return cleanup
    checkpoints = list(checkpoint_files.on_disk(folder).values())
    if models_if_lost is None:
        last = checkpoint_files.on_disk(folder).get(story.resume_point)
        cleanup.files = [path for path in checkpoints[:-1] if path != last]
    else:
        cleanup.files = [*checkpoints, *(folder / file_names.STEPS).glob("fit-[0-9]*-part-[0-9]*.npz")]
        _add_the_model(cleanup, story, job.settings.mlflow.tracking_uri, models_if_lost)
    cleanup.files = [path for path in cleanup.files if _lies_plainly_in(folder, path) and path.is_file()]
    cleanup.loses_last_checkpoint = bool(checkpoints) and checkpoints[-1] in cleanup.files
    cleanup.loses_model = bool(cleanup.logged) or any(path.parent == folder for path in cleanup.files)
    cleanup.bytes = sum(path.stat().st_size for path in cleanup.files) + sum(
        copy.bytes for copy in cleanup.logged
    )
    if deletes:
        for copy in cleanup.logged:
            copy.delete()
        for path in cleanup.files:
            path.unlink(missing_ok=True)
    return cleanup


def _add_the_model(cleanup: Cleanup, story: Story, tracking_uri: str | None, models: LoggedModels) -> None:
    """Add a losing trial's model and its copies in MLflow to the cleanup, unless it is or may be registered."""
    try:
        if models.is_registered(story, tracking_uri):
            cleanup.kept_because = "its model is registered in MLflow"
            return
        cleanup.logged = models.copies_of(story, tracking_uri)
    except StoreUnreadable as error:
        cleanup.kept_because = f"its model may be registered, and MLflow cannot be asked ({error})"
        return
    if story.status != "finished":
        return
    # A file that is newer than the run's last event has been put there by someone else.
    latest = (cleanup.folder / file_names.EVENTS).stat().st_mtime + _CLOCK_SLACK_SECONDS
    names = _OF_THE_MODEL if story.exported is not None else (file_names.WEIGHTS,)
    for path in (our_file(cleanup.folder, name) for name in names):
        if path.is_file() and path.stat().st_mtime <= latest:
            cleanup.files.append(path)


def _lies_plainly_in(folder: Path, path: Path) -> bool:
    """Return whether the path lies in the folder, with no link on the way to it."""
    return path.is_relative_to(folder) and path.resolve() == folder.resolve() / path.relative_to(folder)
