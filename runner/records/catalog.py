"""Finds the runs and sweeps under a folder, and says how each stands.

A folder of thousands of runs must list about as fast as `du` walks it. So a run that has ended is read from its
`summary.json` and the two ends of its journal, and only the others are folded from all their events. The modules for
that are imported when first needed. Nothing here writes, and no link is followed.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from macml.runner.errors import BadInput
from macml.runner.records import file_names, migrations

_NEVER_HOLD_RUNS = {"mlruns", "mlartifacts", "node_modules", "site-packages", "__pycache__"}
_END_BYTES = 4096
_RUN_ENDED = b'{"event":"RunEnded"'


class ListedRun(TypedDict):
    """One run or sweep, as `macml list --json` prints it."""

    folder: str
    kind: str
    """"run" or "sweep"."""
    name: str
    status: str
    """That of `summary.json`, or "killed" if its supervisor has died, or "damaged"."""
    started: str | None
    """In ISO 8601, with the local time zone."""
    seconds: float | None
    """How long it has worked, without the time between a stop and a resume."""
    bytes: int
    metrics: dict[str, float | None]
    """For a sweep, those of its winner so far."""
    objective: str | None
    """The name of the main score among the metrics."""
    progress: float | None
    """For a live one, the share of its work that is done."""
    seconds_left: float | None
    problem: str | None
    """What is wrong with a damaged one."""


def list_folders(root: Path) -> list[ListedRun]:
    """Describe each run and sweep at or under `root`, oldest first."""
    listed = [describe(folder, names) for folder, names in find_folders(root)]
    return sorted(listed, key=lambda one: (one["started"] or "", one["folder"]))


def find_folders(root: Path) -> Iterator[tuple[str, set[str]]]:
    """Yield each run or sweep folder at or under `root` with the names in it, but not the trials of a sweep."""
    waiting = [str(root)]
    while waiting:
        folder = waiting.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if _is_ours(folder, names):
            yield folder, names
            if file_names.SWEEP in names or folder != str(root):  # `--out .` makes the project itself a run.
                continue
        for entry in entries:
            is_skipped = (
                entry.name.startswith(".")
                or entry.name in _NEVER_HOLD_RUNS
                or (entry.name == file_names.PREDICTIONS and file_names.JOB in names)
            )
            if not is_skipped and entry.is_dir(follow_symlinks=False):
                waiting.append(entry.path)


def _is_ours(folder: str, names: set[str]) -> bool:
    """Return whether a folder is a run's or a sweep's, even a damaged one. Other tools write a `job.json` too."""
    if file_names.EVENTS in names and (file_names.JOB in names or file_names.SUMMARY in names):
        return True
    if file_names.SWEEP in names and file_names.MULTIRUN in names:
        return True
    for name, key in ((file_names.JOB, "entry"), (file_names.SWEEP, "trials")):
        try:
            if name in names and {"format", key} <= set(_read_json(f"{folder}/{name}")):
                return True
        except (OSError, ValueError, TypeError):
            continue
    return False


def is_live(folder: str | Path) -> bool:
    """Return whether a process holds the folder's lock, as its supervisor does for as long as it lives."""
    try:
        descriptor = os.open(f"{folder}/{file_names.LOCK}", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # The file system has no locks.
        return False
    finally:
        os.close(descriptor)
    return False


def describe(folder: str, names: set[str]) -> ListedRun:
    """Describe one run or sweep folder that holds these names."""
    is_sweep = file_names.SWEEP in names
    listed = ListedRun(
        folder=folder,
        kind="sweep" if is_sweep else "run",
        name="",
        status="damaged",
        started=None,
        seconds=None,
        bytes=size_of(folder),
        metrics={},
        objective=None,
        progress=None,
        seconds_left=None,
        problem=None,
    )
    live = file_names.LOCK in names and is_live(folder)
    facts = None if is_sweep or live or file_names.TAKEN in names else _read_ended_run(folder)
    if facts is None:
        from macml.runner.records import standing

        try:
            facts = (standing.of_sweep if is_sweep else standing.of_run)(Path(folder), is_live=live)
        except (BadInput, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            listed["problem"] = str(error)
            return listed
    metrics = {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in facts["metrics"].items()
    }
    facts |= {"metrics": metrics, "started": _as_iso(facts["started"]), "seconds": round(facts["seconds"], 1)}
    facts.setdefault(
        "objective", next((name for name in ("val_loss", "loss", *metrics) if name in metrics), None)
    )
    listed.update(facts)  # type: ignore[typeddict-item]
    return listed


def _read_ended_run(folder: str) -> dict[str, Any] | None:
    """Return the facts of a run that has ended after one attempt, or None if its events must be folded."""
    try:
        job = migrations.JOB.upgrade(_read_json(f"{folder}/{file_names.JOB}"))
        summary = _read_json(f"{folder}/{file_names.SUMMARY}")
        descriptor = os.open(f"{folder}/{file_names.EVENTS}", os.O_RDONLY)
        try:
            head = os.pread(descriptor, _END_BYTES, 0)
            tail = os.pread(descriptor, _END_BYTES, max(0, os.fstat(descriptor).st_size - _END_BYTES))
        finally:
            os.close(descriptor)
        started = json.loads(head.partition(b"\n")[0].decode())["time"]
        ended = json.loads(tail[tail.rindex(_RUN_ENDED) :].partition(b"\n")[0].decode())
        if ended["status"] != summary["status"] or len(summary["attempts"]) != 1:
            return None
        facts = {
            "name": str(job["name"]),
            "status": str(summary["status"]),
            "metrics": dict(summary["metrics"]),
        }
        return facts | {"started": started, "seconds": ended["time"] - started}
    except (OSError, ValueError, KeyError, TypeError, migrations.LaterFormat):
        return None


def size_of(folder: str) -> int:
    """Return the bytes of all files in and under a folder, not counting what links lead to."""
    size = 0
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                size += size_of(entry.path) if is_folder else entry.stat(follow_symlinks=False).st_size
    except OSError:  # A live run deletes its older checkpoints.
        pass
    return size


def _read_json(path: str) -> Any:
    """Read a JSON file."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  pathlib would double the cost of a listing.
        return json.loads(file.read().decode())


def _as_iso(moment: float) -> str:
    """Write a time in ISO 8601, to the second."""
    text = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(moment))
    return f"{text[:-2]}:{text[-2:]}"
