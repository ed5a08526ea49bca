"""`Predictor`: a trained run as a function, served by a supervised worker."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macml.runner import launch
from macml.runner.codec import outputs
from macml.runner.errors import BadInput, RunFailed
from macml.runner.jobs.prediction_job import prediction_job
from macml.runner.records.job import Job
from macml.runner.records.trained_run import description_of
from macml.runner.summary import Summary
from macml.runner.tracking.terminal.console import open_console

if TYPE_CHECKING:
    import numpy as np

_POLL_SECONDS = 0.1


class Predictor:
    """A trained run as a function, to be called on one batch after another.

    The model lives in a worker, so a crash or a leak there costs a pause and never this process. Close it,
    or use it in a `with` block, to end the worker.

    Args:
        run: The folder of a finished run, or of a sweep for its winner.
        overrides: Settings, such as `["device=cpu", "monitor.memory_limit_mb=2000"]`.

    Attributes:
        classes: The class of each column of the answers, or None if the model predicts values.

    Raises:
        BadInput: If `run` holds no trained model, or a setting is wrong.

    Example:

    ```python
    import numpy as np

    import macml.runner

    summary = macml.runner.train(["train.epochs=1", "mlflow.enabled=false"])
    with macml.runner.Predictor(summary.folder) as predictor:
        probabilities = predictor(np.zeros((3, 8, 8, 1)))
    assert probabilities.shape == (3, len(predictor.classes))
    ```
    """

    def __init__(self, run: str | os.PathLike[str], overrides: Sequence[str] = ()) -> None:
        """Start a supervised worker that serves the run's model, and read the run's classes."""
        self._service = _Service(run, list(overrides))
        self.classes = outputs.classes(description_of(self._service.run) or {})
        self._one_at_a_time = threading.Lock()
        self._close = weakref.finalize(self, self._service.close)

    def __call__(self, x: Any) -> np.ndarray:
        """Return the model's answers for one batch.

        Args:
            x: Whatever the run was trained on: an array, a DataFrame, a dict, strings or images.

        Returns:
            An array of probabilities, with one column for each class, or of values in the target's own units.

        Raises:
            BadInput: If `x` does not fit the model.
            RunFailed: If the model's own code failed, or no remedy was left.
            RuntimeError: If this predictor has been closed.
        """
        if not self._close.alive:
            raise RuntimeError("This Predictor is closed. Make a new one.")
        with self._one_at_a_time:
            answer = self._service.ask(x)
        if isinstance(answer, BadInput):
            raise answer
        return answer

    def close(self) -> None:
        """End the worker and delete its temporary folder. Calling this again does nothing."""
        self._close()

    def __enter__(self) -> Predictor:
        """Return this predictor, which is closed when the `with` block ends."""
        return self

    def __exit__(self, *_: object) -> None:
        """Close this predictor."""
        self.close()


class _Service:
    """A supervisor on a thread, and a socket in a private folder to which each of its workers connects."""

    def __init__(self, run: str | os.PathLike[str], overrides: list[str]) -> None:
        """Check the run, listen on the socket, and start the supervisor's thread."""
        self._scratch = Path(tempfile.mkdtemp(prefix="macml-"))
        try:
            job = prediction_job("serve", run, overrides, socket=str(self._scratch / "s"))
        except BadInput:
            self._scratch.rmdir()
            raise
        self.run = Path(job.arguments["run"])
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(job.arguments["socket"])
        self._listener.listen()
        self._listener.settimeout(_POLL_SECONDS)
        self._worker: Connection | None = None
        self._unanswered = False
        self._summary: Summary | None = None
        self._thread = threading.Thread(target=self._supervise, args=(job,), name="predictor", daemon=True)
        self._thread.start()

    def _supervise(self, job: Job) -> None:
        """Run the serving job under the supervisor until it ends, and keep its summary."""
        view = launch.View(open_console(stderr=True), progress=False, summary=False)
        self._summary = launch.run(job, self._scratch / "run", view=view)

    def ask(self, x: Any) -> Any:
        """Send a batch to the worker and return its answer or a BadInput.

        If the worker dies, the next gets the batch.
        """
        try:
            message = pickle.dumps((Path.cwd(), x), pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # Each object refuses in its own way.
            return BadInput(f"The input cannot be sent to the model ({error}). Pass an array or a list.")
        if self._worker is not None and self._unanswered:
            # An interrupted call's answer must not pass for this one's.
            with contextlib.suppress(EOFError, OSError):
                self._worker.recv()
        while True:
            worker = self._wait_for_worker()
            try:
                worker.send_bytes(message)
                self._unanswered = True
                answer = worker.recv()
                self._unanswered = False
                return answer
            except (EOFError, OSError):  # The supervisor has ended this worker, and the next gets the batch.
                worker.close()
                self._worker = None
                self._unanswered = False

    def _wait_for_worker(self) -> Connection:
        """Return the connection to the current worker, waiting for one. Raise RunFailed if the supervisor has ended."""
        while self._worker is None:
            if not self._thread.is_alive():
                raise RunFailed(
                    self._summary.cause if self._summary else "The supervisor ended.", self._summary
                )
            with contextlib.suppress(TimeoutError):
                accepted = self._listener.accept()[0]
                accepted.setblocking(True)
                self._worker = Connection(accepted.detach())
        return self._worker

    def close(self) -> None:
        """Hang up on each worker until one takes that as the end of its job, and then delete the private folder."""
        with contextlib.suppress(RunFailed):
            while True:
                self._wait_for_worker().close()
                self._worker = None
        self._listener.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
