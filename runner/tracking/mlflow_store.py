"""Opens an MLflow store and its experiment. This is where MLflow is first imported."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import threading
import warnings
from typing import Any

import filelock
import psutil

from macml.runner.tracking.stores import sqlite_file

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # We try again ourselves, without blocking.
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")

import mlflow

for _noisy in ("mlflow", "alembic", "urllib3"):
    logging.getLogger(_noisy).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=r"(mlflow|sqlalchemy)\b")

SUPERVISOR_TAG = "macml.supervisor"
_REFUSED_IN_KEYS = re.compile(r"[^\w\-. /]|\.{2,}|^[./]+|/+$|/(?=[./])")
_opening = threading.Lock()


def safe_key(name: str) -> str:
    return _REFUSED_IN_KEYS.sub("_", name)[:250] or "_"


def open_experiment(uri: str, name: str) -> tuple[Any, str]:
    """The client and the experiment's id. Processes that create one SQLite store at once would corrupt it."""
    database = sqlite_file(uri)
    if database is not None:
        database.parent.mkdir(parents=True, exist_ok=True)
    with _opening, filelock.FileLock(f"{database}.lock") if database else contextlib.nullcontext():
        client = mlflow.MlflowClient(uri)
        experiment = client.get_experiment_by_name(name)
        if experiment is not None:
            return client, experiment.experiment_id
        # Beside the database, so that the two can be found together from any folder.
        artifacts = database and (database.parent / "mlruns" / re.sub(r"\W", "_", name)).as_uri()
        return client, client.create_experiment(name, artifact_location=artifacts)


def this_supervisor() -> str:
    return f"{socket.gethostname()} {os.getpid()} {psutil.Process().create_time():.0f}"


def end_orphaned_runs(client: Any, experiment_id: str) -> None:
    """Mark as KILLED the runs whose supervisor was on this machine and is gone."""
    for run in client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
        host, _, process = run.data.tags.get(SUPERVISOR_TAG, "").partition(" ")
        if host == socket.gethostname() and not _is_alive(*map(int, process.split())):
            client.set_terminated(run.info.run_id, "KILLED")


def _is_alive(pid: int, created: int) -> bool:
    try:
        process = psutil.Process(pid)
        # The clock may have been set since, so the start time only has to be near.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - created) < 60
    except psutil.NoSuchProcess:
        return False
