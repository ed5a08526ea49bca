"""Where an MLflow store is, and the way to its UI. Nothing here imports MLflow."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from macml.callbacks.events import Tracked
from macml.runner.errors import BadInput
from macml.runner.records.secrets import without_login

_SQLITE = "sqlite:///"
_UI_PORT = 5001  # macOS's AirPlay Receiver holds MLflow's own 5000.
_LOCAL_UI = f"http://127.0.0.1:{_UI_PORT}"
LONGEST_VALUE = 5000


def absolute_uri(configured: str | None) -> str:
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    if uri.endswith((".db", ".sqlite")) and "://" not in uri:
        uri = _SQLITE + uri
    database = sqlite_file(uri)
    return uri if database is None else f"{_SQLITE}{database.expanduser().absolute()}"


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def as_problem(error: Exception) -> str:
    text = without_login(" ".join(str(error).split()))
    return text if isinstance(error, BadInput) else text[:200] or type(error).__name__


def ui_command(uri: str) -> str | None:
    """One worker and no job runner: a quarter of the start-up time of a bare `mlflow ui`."""
    if uri.startswith("http"):
        return None
    store = "" if sqlite_file(uri) == Path.cwd() / "mlflow.db" else f" --backend-store-uri {shlex.quote(uri)}"
    return f"MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false mlflow ui --workers 1 --port {_UI_PORT}{store}"


def run_link(tracked: Tracked) -> str:
    server = tracked.tracking_uri.rstrip("/") if tracked.tracking_uri.startswith("http") else _LOCAL_UI
    return f"{server}/#/experiments/{tracked.experiment_id}/runs/{tracked.run_id}"
