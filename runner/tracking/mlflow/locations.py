"""Where an MLflow store is, and the way to its UI. Nothing here imports MLflow."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote, urlencode

from macml.callbacks.events import Tracked
from macml.runner.errors import BadInput
from macml.runner.records.job import SWEEP_TAG
from macml.runner.records.ranking import Ranking
from macml.runner.records.secrets import without_login

_SQLITE = "sqlite:///"
_UI_PORT = 5001  # macOS's AirPlay Receiver holds MLflow's own 5000.
_LOCAL_UI = f"http://127.0.0.1:{_UI_PORT}"
LONGEST_VALUE = 5000
# Without it the UI opens its pages for language models.
_TRAINING_VIEW = {"workflowType": "machine_learning"}
_REFUSED_IN_KEYS = re.compile(r"[^\w\-. /]|\.{2,}|^[./]+|/+$|/(?=[./])")


def safe_key(name: str) -> str:
    """Return a name that MLflow accepts as a key, with "_" for what it refuses."""
    return _REFUSED_IN_KEYS.sub("_", name)[:250] or "_"


def absolute_uri(configured: str | None) -> str:
    """Return the tracking URI to use, with a SQLite path made absolute: the configured one, the
    environment's, or `./mlflow.db`.
    """
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    if uri.endswith((".db", ".sqlite")) and "://" not in uri:
        uri = _SQLITE + uri
    database = sqlite_file(uri)
    return uri if database is None else f"{_SQLITE}{database.expanduser().absolute()}"


def sqlite_file(uri: str) -> Path | None:
    """Return the database file of a SQLite URI, or None for any other URI."""
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


def as_problem(error: Exception) -> str:
    """Return an error of MLflow's as one short line, without SQL, logins or a server's HTML."""
    text = str(error).partition("[SQL:")[0]
    text = re.split(r"(?i)(?:Response body: )?'?<(?:!doctype|html)", text)[0]
    text = without_login(" ".join(text.split()))
    return text if isinstance(error, BadInput) else text[:200] or type(error).__name__


def ui_command(uri: str) -> str | None:
    """Return the command that starts MLflow's UI for a local store, or None for a server.

    With one worker and no job runner, it takes a quarter of the start-up time of a bare `mlflow ui`.
    """
    if uri.startswith("http"):
        return None
    store = "" if sqlite_file(uri) == Path.cwd() / "mlflow.db" else f" --backend-store-uri {shlex.quote(uri)}"
    return f"MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false mlflow ui --workers 1 --port {_UI_PORT}{store}"


def run_link(tracked: Tracked) -> str:
    """Return the URL of a run's page in MLflow's UI."""
    return _link(tracked, f"runs/{tracked.run_id}", {})


def trials_link(tracked: Tracked, ranking: Ranking) -> str:
    """Return the URL of MLflow's table of a sweep's trials, sorted by their objective.

    Only a table that is sorted by a metric does not fold them away.
    """
    query = {
        "searchFilter": f"tags.`{SWEEP_TAG}`='{ranking.sweep.key}'",
        "orderByKey": f"metrics.`{safe_key(ranking.objective)}`",
        "orderByAsc": str(ranking.minimise).lower(),
    }
    return _link(tracked, "runs", query)


def _link(tracked: Tracked, page: str, query: dict[str, str]) -> str:
    """Return the URL of a page of the run's experiment, on its server or in the local UI."""
    server = tracked.tracking_uri.rstrip("/") if tracked.tracking_uri.startswith("http") else _LOCAL_UI
    return f"{server}/#/experiments/{tracked.experiment_id}/{page}?{urlencode(_TRAINING_VIEW | query, quote_via=quote)}"
