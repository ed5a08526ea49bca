"""The run folder: its lock, the stored job and the files that say what happened."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock

from macml.callbacks.events import Event, decode
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import write_json
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.story import Story

FORMAT = 1

Stored = TypeVar("Stored")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder. The system frees the lock when its holder dies, so none is ever stale."""
    lock = filelock.FileLock(folder / file_names.LOCK, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BadInput(
            f"{folder} is in use by a run that is still going. Wait for it, or stop it first."
        ) from None
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def holds_a_run(folder: Path) -> bool:
    return (folder / file_names.JOB).exists()


def store_job(folder: Path, job: Job) -> None:
    write_json(folder / file_names.JOB, {"format": FORMAT, **job.to_json()}, private=True)


def stored_job(folder: Path) -> Job:
    path = folder / file_names.JOB
    if not path.is_file():
        problem = "holds no run (it has no job.json)" if folder.is_dir() else "is not a folder"
        raise BadInput(f"{folder} {problem}. Give the run folder that the closing summary named.")
    job = read_versioned(path, Job.from_json)
    return job if Path(job.directory).is_dir() else job.moved_to(str(Path.cwd()))


def read_versioned(path: Path, build: Callable[[dict[str, Any]], Stored], latest: int = FORMAT) -> Stored:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if (version := record["format"]) <= latest:
            return build(record)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{path} cannot be read ({error}). The rest of its folder is left as it is. "
            "Restore the file from a copy, or start a new run."
        ) from None
    raise BadInput(f"{path.parent} has format {version}, from a later macml-train. Upgrade to open it.")


def read_events(folder: Path) -> Iterator[Event]:
    path = folder / file_names.EVENTS
    if path.exists():
        with path.open("rb") as lines:
            yield from filter(None, map(decode, lines))


def log_path(folder: Path, attempt: int) -> Path:
    return folder / file_names.LOGS / f"attempt-{attempt}.log"


def taken_names(folder: Path) -> dict[str, str]:
    """The names in the run folder that the script has used, each with the one that our own file has instead."""
    path = folder / file_names.TAKEN
    names = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {name: f"macml-{name}" for name in names}


def our_file(folder: Path, name: str) -> Path:
    return folder / taken_names(folder).get(name, name)


def shared_folder(job: Job, folder: Path) -> Path:
    """That of the sweep, for a trial on the sweep's own machine. Any other run shares only with itself."""
    parents = folder.parents if SWEEP_TAG in job.tags else ()
    return next((parent for parent in parents if (parent / file_names.SWEEP).exists()), folder)


def story_of(folder: Path) -> Story:
    return Story(read_events(folder))


def holds_unfinished(folder: Path, job: Job, keys: Iterable[str]) -> bool:
    """Whether the same command again should go on: the folder's job agrees in these arguments, and has not finished."""
    if not holds_a_run(folder):
        return False
    before, now = stored_job(folder), json.loads(json.dumps(job.arguments))
    same = before.entry == job.entry and all(before.arguments.get(key) == now[key] for key in keys)
    return same and story_of(folder).status != "finished"
