"""`resume=RUN_DIR train.epochs=N` for a script: the stored job with more epochs, or a refusal that says why not."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput
from macml.runner.jobs.epoch_count import EpochSource, find_epoch_source
from macml.runner.jobs.script_flags import with_flags
from macml.runner.jobs.swept_script import parse_script
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.run_folder import shared_folder, story_of
from macml.runner.records.stored_source import StoredSource
from macml.runner.records.story import Story


def with_more_epochs(job: Job, folder: Path, typed: str) -> Job:
    """Return a script's job such that its one fit call has the `typed` number of epochs. Raises BadInput."""
    if not (typed.isdecimal() and int(typed) > 0):
        raise BadInput(f"train.epochs must be a whole number from 1 up, not {typed}.")
    epochs = int(typed)
    story = story_of(folder)
    planned = _planned_epochs(job, folder, story)
    if epochs == job.arguments.get("epochs", planned):
        return job
    _check_can_go_on(folder, story, epochs, planned)
    arguments: dict[str, Any] = job.arguments | {"epochs": epochs}
    is_swept_at_fit = "epochs" in arguments.get("built_in", {})
    source = EpochSource() if is_swept_at_fit else _epoch_source(job, folder)
    if source.constant is not None:
        arguments["constants"] = arguments.get("constants", {}) | {source.constant: str(epochs)}
    elif source.flag is not None:
        arguments["argv"] = with_flags(arguments["argv"], [(source.flag, epochs)])
    else:
        arguments["built_in"] = arguments.get("built_in", {}) | {"epochs": epochs}
    return replace(job, arguments=arguments)


def _planned_epochs(job: Job, folder: Path, story: Story) -> int:
    """Return the epochs that the script's one fit call was last given, or raise BadInput if it has no such call."""
    fits = [attempt.fit for attempt in story.attempts if attempt.fit is not None]
    if len(story.fits) > 1:
        raise BadInput(
            f"{job.name} makes several fit calls, so train.epochs cannot say which one to lengthen."
        )
    if not fits or not fits[-1].resumable or (fits[-1].optimizer is None and story.epochs == 0):
        raise BadInput(
            f"train.epochs lengthens a call of Keras's fit, and the run in {folder} has recorded none."
        )
    return fits[-1].epochs


def _check_can_go_on(folder: Path, story: Story, epochs: int, planned: int) -> None:
    """Raise BadInput unless the run can reach this epoch from its last checkpoint."""
    has_finished = story.status == "finished"
    if epochs < story.epochs + (0 if has_finished else 1):
        raise BadInput(
            f"This run has completed epoch {story.epochs}, and cannot go back to train.epochs={epochs}. Ask for more, "
            "or start a new run."
        )
    if has_finished and story.epochs < planned:
        raise BadInput(
            f"A callback, such as early stopping, ended this run in epoch {story.epochs}, so train.epochs={epochs} "
            "would train nothing more."
        )
    has_steps = any((folder / file_names.STEPS).glob("fit-*.npz"))
    if has_finished and not (has_steps and checkpoint_files.on_disk(folder)):
        raise BadInput(
            f"{folder} has no checkpoint with a record of its steps to continue from. It was cleaned, "
            "the record was over "
            "1 GB, or an earlier macml-train made it. Start a new run."
        )


def _epoch_source(job: Job, folder: Path) -> EpochSource:
    """Read the code that will run, which for a trial is its sweep's, and find where its epochs come from."""
    project = ProjectPaths(job.directory)
    script = str(Path(job.arguments["script"]).resolve())
    contents = StoredSource(shared_folder(job, folder), project).contents()
    is_stored = SWEEP_TAG in job.tags and script in contents
    for path in () if is_stored else {*contents, script}:
        with contextlib.suppress(OSError):
            contents[path] = Path(path).read_bytes()
    if script not in contents:
        raise BadInput(f"{script} is gone. Put it back to continue.")
    files = {project.name_of(path): parse_script(Path(path), content) for path, content in contents.items()}
    return find_epoch_source(files, project.name_of(script))
