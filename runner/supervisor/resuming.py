"""What a resume checks before it changes anything, and what it says that it will do."""

from __future__ import annotations

from pathlib import Path

from macml.callbacks import events as e
from macml.runner.errors import BadInput
from macml.runner.records import checkpoint_files
from macml.runner.records.job import Job
from macml.runner.records.run_folder import read_events
from macml.runner.records.story import Story


def epochs_of(job: Job) -> int | None:
    return job.arguments.get("train", {}).get("epochs")


def check_epochs(job: Job, before: Job, story: Story, folder: Path) -> None:
    """Raises BadInput if the run cannot end after the epochs that are now asked for."""
    asked, planned, step = epochs_of(job), epochs_of(before), story.resume_point[1]
    if asked is None or planned is None or asked == planned:
        return
    has_finished = story.status == "finished"
    if not checkpoint_files.on_disk(folder):
        if has_finished:
            raise BadInput(
                f"{folder} has no checkpoint left to train on from, and training it again would overwrite its "
                "model. Start a new run."
            )
        return
    ends = [event for event in read_events(folder) if isinstance(event, e.EpochEnded) and event.step <= step]
    whole, at = (ends[-1].epoch + 1, ends[-1].step) if ends else (0, 0)
    if asked < (begun := whole + (step > at)):
        raise BadInput(
            f"This run has reached epoch {begun}, and cannot go back to train.epochs={asked}. "
            f"Ask for {begun} or more, or start a new run."
        )
    if has_finished and ends and whole < planned:
        raise BadInput(
            f"A callback, such as early stopping, ended this run in epoch {whole}, so train.epochs={asked} "
            "would train nothing more. Start a new run with more patience, or without that callback."
        )


def announcement(job: Job, before: Job, step: int) -> e.Notice:
    text = f"Resuming {job.name} from step {step:,}."
    if not step:
        text = f"There is no checkpoint to go on from, so {job.name} begins again."
    if epochs_of(job) != epochs_of(before):
        text += (
            f" It now runs for up to {epochs_of(job)} epochs, and a schedule that scales with them follows."
        )
    return e.Notice(text)
