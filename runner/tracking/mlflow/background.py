"""Work on an MLflow store, done on a thread so that a store that is slow or down never stalls a run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from macml.runner.tracking.mlflow.locations import as_problem

NO_ANSWER = "the store did not answer in time"
_PATIENCE_SECONDS = 15.0
_LOCAL_PATIENCE_SECONDS = 120.0  # Another process may be creating the store.


class StoreThread:
    """Runs work on an MLflow store on a thread, and waits for it only while the store keeps answering."""

    def __init__(self, uri: str) -> None:
        """Choose how long to wait for the store at `uri`, without starting a thread."""
        self._patience = _PATIENCE_SECONDS if uri.startswith("http") else _LOCAL_PATIENCE_SECONDS
        self._thread: threading.Thread | None = None
        self._answered_at = time.monotonic()
        self.problem: str | None = None
        """What went wrong in the latest try."""

    def start(self, work: Callable[[], object]) -> None:
        """Start `work` on a new daemon thread."""
        self._thread = threading.Thread(target=work, name="mlflow", daemon=True)
        self._thread.start()

    def tries(self, work: Callable[[], None]) -> bool:
        """Call `work` and return whether it succeeded. An exception is kept in `problem` and not raised."""
        try:
            work()
            self.problem = None
        except Exception as error:  # Whatever MLflow raises, all that it would get is safe on disk.
            self.problem = as_problem(error)
        return self.problem is None

    def note_answer(self) -> None:
        """Note that the store has just answered, which restarts the time that `wait` allows."""
        self._answered_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Return whether the thread is still at work."""
        return self._thread is not None and self._thread.is_alive()

    def wait(self, extra_seconds: float = 0.0, until: Callable[[], bool] = lambda: False) -> None:
        """Wait until the work has ended, the store has been silent for too long, or `until` says so."""
        self.note_answer()
        while self._thread is not None and self.is_busy and not until():
            if time.monotonic() - self._answered_at > self._patience + extra_seconds:
                return
            self._thread.join(0.05)

    def outcome(self, extra_seconds: float = 0.0, until: Callable[[], bool] = lambda: False) -> str | None:
        """Wait for the work, and then return what is wrong with the store, or None."""
        self.wait(extra_seconds, until)
        return self.problem or (NO_ANSWER if self.is_busy else None)
