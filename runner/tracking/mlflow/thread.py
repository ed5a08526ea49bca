"""Feeds a run's events to MLflow as they come, and tries again while the store is down."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from macml.callbacks import events as e
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.run_folder import our_file
from macml.runner.records.secrets import flatten
from macml.runner.records.story import Story
from macml.runner.tracking.curves import Curves, Point
from macml.runner.tracking.mlflow.background import StoreThread
from macml.runner.tracking.mlflow.locations import sqlite_file

if TYPE_CHECKING:
    from macml.runner.tracking.mlflow.run import MlflowRun

_SEND_SECONDS = 5.0
_LONGEST_PAUSE = 60.0
_SLOWEST_UPLOAD_BYTES_A_SECOND = 500_000


class MlflowThread:
    """A reader of events that logs them to MLflow from a thread of its own."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        past: Iterable[e.Event],
        publish: e.Report,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Replay the `past` events, without starting the thread. A point that the store already holds adds nothing.

        `meanwhile` is called once MLflow is imported. Two threads that import at once can fail each other.
        """
        self._meanwhile = meanwhile
        self._job = job
        self._folder = folder
        self._publish = publish
        self._story = Story()
        self._curves = Curves(job.kind.owns_its_process, keeps_best=_may_export_other_weights(job))
        self._unsent: list[Point] = []
        for event in past:
            self._take(event)
        self._events: queue.SimpleQueue[e.Event] = queue.SimpleQueue()
        self._ending = threading.Event()
        self._new_store_lock = filelock.FileLock(folder / file_names.NEW_STORE_LOCK, thread_local=False)
        self._run: MlflowRun | None = None
        self._background = StoreThread(str(job.settings.mlflow.tracking_uri))
        self._warned = False

    def __call__(self, event: e.Event) -> None:
        """Queue an event for MLflow, unless it is the user's printed output."""
        if not isinstance(event, e.Printed):
            self._events.put(event)

    def start(self) -> None:
        """Start the thread that sends to the store.

        A script's own MLflow calls take no lock, and two processes that create one store corrupt it. So until the
        first try to create a SQLite store has ended, a lock in the run folder holds the script's connections back.
        """
        database = sqlite_file(str(self._job.settings.mlflow.tracking_uri))
        is_new = database is not None and not (database.exists() and database.stat().st_size)
        if is_new and self._job.kind.owns_its_process:
            with contextlib.suppress(OSError):  # A folder that cannot be written to ends the run by itself.
                self._new_store_lock.acquire()
        self._background.start(self._work)
        # With `debug` the script runs in this process, where our own connection would be held too.
        if self._job.settings.debug:
            self._background.wait(until=lambda: not self._new_store_lock.is_locked)

    def finish(self, give_up: Callable[[], bool]) -> str | None:
        """Send what is left and close the run, waiting while the store keeps answering.

        Return what is wrong if it did not get everything.
        """
        self._ending.set()
        model = our_file(self._folder, file_names.MODEL)
        upload = model.stat().st_size / _SLOWEST_UPLOAD_BYTES_A_SECOND if model.exists() else 0
        return self._background.outcome(upload, give_up)

    def _take(self, event: e.Event) -> None:
        """Add an event to the story, and keep the points that it makes final for sending."""
        self._story.add(event)
        self._unsent += self._curves.add(event)

    def _work(self) -> None:
        """Send the queued events every few seconds until the run ends, pausing for longer while the store fails."""
        pause = _SEND_SECONDS
        for round_number in itertools.count():
            last_round = self._ending.is_set()
            while not self._events.empty():
                self._take(self._events.get())
            if self._background.tries(functools.partial(self._send, last_round)):
                pause = _SEND_SECONDS
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)
                if not last_round:
                    self._warn_once()
            self._let_the_script_connect()
            if last_round:
                return
            if round_number == 0:
                self._meanwhile()
            self._ending.wait(pause)

    def _let_the_script_connect(self) -> None:
        """Release the lock that is held while a new store is made, and delete its file."""
        if self._new_store_lock.is_locked:
            with contextlib.suppress(OSError):
                Path(self._new_store_lock.lock_file).unlink()
            self._new_store_lock.release()

    def _send(self, last_round: bool) -> None:
        """Open the MLflow run if need be, send the new points and tags, and in the last round close it."""
        if self._run is None:
            from macml.runner.tracking.mlflow.run import MlflowRun

            self._run = MlflowRun(self._job, self._folder, self._story, self._background.note_answer)
            self._publish(self._run.tracked)
        self._run.send_points(self._unsent)
        self._run.send_tags()
        if last_round:
            self._run.close()

    def _warn_once(self) -> None:
        """Tell the user, the first time only, that MLflow cannot be written to."""
        if not self._warned:
            self._warned = True
            problem = self._background.problem
            self._publish(e.Notice(f"MLflow cannot be written to ({problem}). Training continues."))


def _may_export_other_weights(job: Job) -> bool:
    """Return whether a config job may end on other weights than its last epoch's: the best ones, or an average."""
    if not job.kind.from_config:
        return False
    settings = flatten(job.arguments)
    switches = [
        value for key, value in settings.items() if key.endswith((".restore_best_weights", ".use_ema"))
    ]
    return settings.get("train.keep") == "best" or any(switches)
