"""Feeds MLflow from a thread, so that a store that is slow or down never stalls or fails a run."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from macml.callbacks import events as e
from macml.runner.records.job import Job
from macml.runner.records.story import Story
from macml.runner.tracking.curves import Curves, Point
from macml.runner.tracking.mlflow.locations import NO_ANSWER, as_problem, sqlite_file

if TYPE_CHECKING:
    from macml.runner.tracking.mlflow.run import MlflowRun

_SEND_SECONDS = 2.0
_LONGEST_PAUSE = 60.0
_PATIENCE_SECONDS = 15.0
_LOCAL_PATIENCE_SECONDS = 120.0
_SLOWEST_UPLOAD_BYTES_A_SECOND = 500_000


class MlflowThread:
    def __init__(self, job: Job, folder: Path, past: Iterable[e.Event], publish: e.Report) -> None:
        """`past` is replayed first. A point that the store already holds adds nothing."""
        self._job, self._folder, self._publish = job, folder, publish
        self._story, self._curves = Story(), Curves()
        self._unsent: list[Point] = []
        for event in past:
            self._take(event)
        self._events: queue.SimpleQueue[e.Event] = queue.SimpleQueue()
        self._ending, self._tried = threading.Event(), threading.Event()
        self._run: MlflowRun | None = None
        self._answered_at = time.monotonic()
        self._problem: str | None = None
        self._warned = False
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)

    def __call__(self, event: e.Event) -> None:
        if not isinstance(event, e.Printed):
            self._events.put(event)

    def start(self) -> None:
        self._thread.start()

    def wait_for_a_new_store(self) -> None:
        """A script's own MLflow calls take no lock, and two processes that create one store corrupt it."""
        database = sqlite_file(str(self._job.settings.mlflow.tracking_uri))
        if database is not None and not database.exists():
            self._tried.wait(_LOCAL_PATIENCE_SECONDS)

    def finish(self, give_up: Callable[[], bool]) -> str | None:
        """Wait while the store keeps answering. Returns what is wrong, if it did not get everything."""
        self._ending.set()
        self._answered_at = time.monotonic()
        model = self._folder / "model.keras"
        remote = str(self._job.settings.mlflow.tracking_uri).startswith("http")
        patience = _PATIENCE_SECONDS if remote else _LOCAL_PATIENCE_SECONDS
        patience += model.stat().st_size / _SLOWEST_UPLOAD_BYTES_A_SECOND if model.exists() else 0
        while self._thread.is_alive():
            if give_up() or time.monotonic() - self._answered_at > patience:
                return self._problem or NO_ANSWER
            self._thread.join(0.05)
        return self._problem

    def _take(self, event: e.Event) -> None:
        self._story.add(event)
        self._unsent += self._curves.add(event)

    def _work(self) -> None:
        pause = _SEND_SECONDS
        while True:
            last_round = self._ending.is_set()
            while not self._events.empty():
                self._take(self._events.get())
            try:
                self._send(last_round)
                self._problem, pause = None, _SEND_SECONDS
            except Exception as error:  # Whatever MLflow raises, the events are safe on disk.
                self._complain(error, last_round)
                pause = min(2 * pause, _LONGEST_PAUSE)
            self._tried.set()
            if last_round:
                return
            self._ending.wait(pause)

    def _send(self, last_round: bool) -> None:
        if self._run is None:
            from macml.runner.tracking.mlflow.run import MlflowRun

            self._run = MlflowRun(self._job, self._folder, self._story, self._note_answer)
            self._publish(self._run.tracked)
        self._run.send_points(self._unsent)
        self._run.send_tags()
        if last_round:
            self._run.close()

    def _note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def _complain(self, error: Exception, last_round: bool) -> None:
        self._problem = as_problem(error)
        if not self._warned and not last_round:
            self._warned = True
            self._publish(e.Notice(f"MLflow cannot be written to ({self._problem}). Training goes on."))
