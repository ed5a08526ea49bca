"""An SQLite store appears whole or not at all. MLflow makes one in many steps, and cannot go on after a kill."""

from __future__ import annotations

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput


def open_whole(database: Path, connect: Callable[[str], Any]) -> Any:
    """MLflow's client for it. The caller holds the store's lock. Raises BadInput if the store is of no use."""
    if not (database.exists() and database.stat().st_size):
        _create(database.resolve(), connect)
    was_finished = _was_finished(database)
    try:
        return connect(f"sqlite:///{database}")
    except Exception:
        if was_finished:
            raise
        raise BadInput(
            f"{database} was left half made by a run that was stopped, and holds no runs. "
            "Move it away, and a new one is made"
        ) from None


def _create(database: Path, connect: Callable[[str], Any]) -> None:
    prefix = f".partial-{database.name}-"
    for leftover in database.parent.iterdir():
        if leftover.name.startswith(prefix):
            shutil.rmtree(leftover, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=database.parent) as scratch:
            made = Path(scratch, "store.db")
            connect(f"sqlite:///{made}").search_experiments(max_results=1)
            if not (database.exists() and database.stat().st_size):  # MLflow's own UI takes no lock.
                made.replace(database)
    except Exception as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise BadInput(
            f"{database} could not be made: {cause}. See that its disk has room and can be written to"
        ) from None


def _was_finished(database: Path) -> bool:
    """MLflow's last step in making a store is to add its default experiment."""
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=30)) as store:
            has_table = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'").fetchone()
            return bool(has_table and store.execute("SELECT 1 FROM experiments").fetchone())
    except sqlite3.OperationalError:  # It is busy, or out of reach, which says nothing of what it holds.
        raise
    except sqlite3.DatabaseError as error:
        raise BadInput(f"{database} is damaged: {error}. Move it away, and a new one is made") from None
