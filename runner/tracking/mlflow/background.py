"""Work on an MLflow store, done on a thread so that a store that is slow or down never stalls a run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from macml.runner.tracking.mlflow.locations import as_problem

NO_ANSWER = "the store did not answer in time"
_PATIENCE_SECONDS = 15.0
_LOCAL_PATIENCE_SECONDS = 120.0  # Another process may be creating the store.


class Background:
    def __init__(self, uri: str) -> None:
        self._patience = _PATIENCE_SECONDS if uri.startswith("http") else _LOCAL_PATIENCE_SECONDS
        self._thread: threading.Thread | None = None
        self._answered_at = time.monotonic()
        self.problem: str | None = None
        """What went wrong in the latest try."""

    def start(self, work: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=work, name="mlflow", daemon=True)
        self._thread.start()

    def tries(self, work: Callable[[], None]) -> bool:
        try:
            work()
            self.problem = None
        except Exception as error:  # Whatever MLflow raises, all that it would get is safe on disk.
            self.problem = as_problem(error)
        return self.problem is None

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self, extra_seconds: float = 0.0, until: Callable[[], bool] = lambda: False) -> None:
        """Until the work has ended, the store has been silent for too long, or `until` says so."""
        self.note_answer()
        while self._thread is not None and self.is_busy and not until():
            if time.monotonic() - self._answered_at > self._patience + extra_seconds:
                return
            self._thread.join(0.05)

    def outcome(self, extra_seconds: float = 0.0, until: Callable[[], bool] = lambda: False) -> str | None:
        """Wait, and then say what is wrong with the store, if anything."""
        self.wait(extra_seconds, until)
        return self.problem or (NO_ANSWER if self.is_busy else None)
