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
from macml.runner.records import file_names, migrations
from macml.runner.records.files import write_json
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.story import Story

_LONGEST_LOOK_SECONDS = 0.2
"""`macml list` holds the lock for a moment, to see whether a run is live."""

Stored = TypeVar("Stored")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder. The system frees the lock when its holder dies, so none is ever stale."""
    lock = filelock.FileLock(folder / file_names.LOCK, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_LONGEST_LOOK_SECONDS)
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
    """Return whether the folder has a stored job."""
    return (folder / file_names.JOB).exists()


def store_job(folder: Path, job: Job) -> None:
    """Write the job into its run folder. For the user's code, also note where that folder lies in the project."""
    record = {"format": migrations.JOB.current, **job.to_json()}
    place = folder.resolve()
    directory = Path(job.directory).resolve()
    if job.kind.owns_its_process and place.is_relative_to(directory):
        record["place"] = str(place.relative_to(directory))
    write_json(folder / file_names.JOB, record, private=True)


def stored_job(folder: Path) -> Job:
    """Read a run folder's job, with its paths led to where the project lies now. Raises BadInput."""
    path = folder / file_names.JOB
    if not path.is_file():
        problem = "holds no run (it has no job.json)" if folder.is_dir() else "is not a folder"
        raise BadInput(f"{folder} {problem}. Give the run folder that the closing summary named.")
    job, place = read_versioned(
        path, migrations.JOB, lambda record: (Job.from_json(record), record.get("place"))
    )
    if (moved := _in_the_project_around(folder, job, place)) is not None:
        return moved
    return job if Path(job.directory).is_dir() else job.moved_to(str(Path.cwd()))


def _in_the_project_around(folder: Path, job: Job, place: str | None) -> Job | None:
    """Return a script's job in the project that holds its run folder now, if that is a moved or a copied one."""
    parts = folder.resolve().parts
    inner = Path(place or ".").parts
    if place is None or parts[len(parts) - len(inner) :] != inner:
        return None
    directory = Path(*parts[: len(parts) - len(inner)])
    if directory == Path(job.directory).resolve():
        return None
    moved = job.moved_to(str(directory))
    # A run folder that was copied alone has no script around it.
    script = Path(moved.arguments["script"])
    return moved if script.is_relative_to(directory) and script.exists() else None


def stored_directory(folder: Path) -> str:
    """Return the project's directory as `job.json` has it, even if the project has moved since."""
    return read_versioned(folder / file_names.JOB, migrations.JOB, lambda record: record["directory"])


def read_versioned(
    path: Path, kind: migrations.StoredFormat, build: Callable[[dict[str, Any]], Stored]
) -> Stored:
    """Read a JSON file, bring it to the current format and `build` a value from it. Raises BadInput."""
    try:
        return build(kind.upgrade(json.loads(path.read_text(encoding="utf-8"))))
    except migrations.LaterFormat as later:
        raise BadInput(f"{path.parent} has {later}. Upgrade to open it.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{path} cannot be read ({error}). The rest of its folder is left as it is. "
            "Restore the file from a copy, or start a new run."
        ) from None


def read_events(folder: Path) -> Iterator[Event]:
    """Yield the events in a run's journal, without torn or unknown lines."""
    path = folder / file_names.EVENTS
    if path.exists():
        with path.open("rb") as lines:
            yield from filter(None, map(decode, lines))


def log_path(folder: Path, attempt: int) -> Path:
    """Return the path of an attempt's log."""
    return folder / file_names.LOGS / f"attempt-{attempt}.log"


def taken_names(folder: Path) -> dict[str, str]:
    """Return the names in the run folder that the script has used, each with the name of our own file instead."""
    path = folder / file_names.TAKEN
    names = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {name: f"macml-{name}" for name in names}


def our_file(folder: Path, name: str) -> Path:
    """Return the path of one of our files in the run folder, which has another name if the script has taken its own."""
    return folder / taken_names(folder).get(name, name)


def shared_folder(job: Job, folder: Path) -> Path:
    """Return the sweep's folder for a trial on the sweep's own machine, and otherwise the run's own folder."""
    parents = folder.parents if SWEEP_TAG in job.tags else ()
    return next((parent for parent in parents if (parent / file_names.SWEEP).exists()), folder)


def story_of(folder: Path) -> Story:
    """Read a run's events, and fold them into what happened."""
    return Story(read_events(folder))


def holds_unfinished(folder: Path, job: Job, keys: Iterable[str]) -> bool:
    """Return whether the folder holds an unfinished run of the same job, judged by these `keys` of its arguments."""
    if not holds_a_run(folder):
        return False
    before = stored_job(folder)
    now = json.loads(json.dumps(job.arguments))
    same = before.entry == job.entry and all(before.arguments.get(key) == now[key] for key in keys)
    return same and story_of(folder).status != "finished"
