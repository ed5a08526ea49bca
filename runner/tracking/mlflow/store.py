"""Opens an MLflow store and its experiment. This is where MLflow is first imported."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import filelock

from macml.runner.errors import BadInput
from macml.runner.records.notices import tell
from macml.runner.tracking.mlflow.locations import sqlite_file
from macml.runner.tracking.mlflow.owners import SCRIPT_TAG, SUPERVISOR_TAG, is_gone, this_process

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # We try again ourselves, without blocking.
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")

import mlflow

for _noisy in ("mlflow", "alembic", "urllib3"):
    logging.getLogger(_noisy).setLevel(logging.ERROR)
# It logs a traceback for each error that it then raises, and we report those in one line.
logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"(mlflow|sqlalchemy)\b")

STATUSES = {
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
    "running": "KILLED",
    "paused": "SCHEDULED",
    "pruned": "FINISHED",  # The UI draws KILLED as a failure. The tag `status` tells the two apart.
}
_KEY_TAG = "macml.key"
_SHOWN_CHARACTERS = 20  # Of a name, in the UI's table of runs.
_TESTED_TABLES = ("3.18.", "3.19.")
"""The releases of MLflow whose tables we have seen. Only into these do we write SQL."""
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_opening = threading.Lock()


def open_experiment(uri: str, name: str) -> tuple[Any, str]:
    """Open a store, creating it and the experiment if need be, and return the client and the experiment's id.

    It takes a lock, since processes that create one SQLite store at once would corrupt it.
    """
    database = sqlite_file(uri)
    if database is not None:
        database.parent.mkdir(parents=True, exist_ok=True)
    with _opening, filelock.FileLock(f"{database}.lock") if database else contextlib.nullcontext():
        client = _open_sqlite(database) if database else mlflow.MlflowClient(uri)
        name, experiment = _not_deleted(client, name)
        # Beside the database, so that the two can be found together from any folder.
        artifacts = database and database.parent / "mlruns" / re.sub(r"\W", "_", name)
        if experiment is None:
            # Without this tag the UI opens on its pages for language models, which show no runs.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return client, client.create_experiment(name, artifacts and artifacts.as_uri(), kind)
        if database and artifacts:
            _follow_a_move(database, experiment.artifact_location, artifacts)
        return client, experiment.experiment_id


def _not_deleted(client: Any, wanted: str) -> tuple[str, Any]:
    """Return the first name, from `wanted` on with a number, that is no deleted experiment's, and its
    experiment or None.

    A deleted experiment keeps its name and takes no runs. Restoring it would bring back all that it held.
    """
    name = wanted
    number = 1
    while (experiment := client.get_experiment_by_name(name)) and experiment.lifecycle_stage == "deleted":
        number += 1
        name = f"{wanted}-{number}"
    if name != wanted:
        tell(
            f"MLflow's experiment {wanted} was deleted, so this is logged to {name}. mlflow.experiment names another."
        )
    return name, experiment


def _open_sqlite(database: Path) -> Any:
    """Return MLflow's client for a SQLite store, creating it if need be, or raise BadInput if it is of no use.

    The caller holds the store's lock.
    """
    if not (database.exists() and database.stat().st_size):
        _create(database.resolve())
    was_finished = _was_finished(database)
    try:
        return mlflow.MlflowClient(f"sqlite:///{database}")
    except Exception:
        if was_finished:
            raise
        raise BadInput(
            f"{database} was left half made by a run that was stopped, and holds no runs. "
            "Move it away, and a new one is made"
        ) from None


def _create(database: Path) -> None:
    """Create a new SQLite store under another name, and then move it into place.

    MLflow makes a store in many steps, and cannot go on after a kill.
    """
    prefix = f".partial-{database.name}-"
    for leftover in database.parent.iterdir():
        if leftover.name.startswith(prefix):
            shutil.rmtree(leftover, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=database.parent) as scratch:
            made = Path(scratch, "store.db")
            mlflow.MlflowClient(f"sqlite:///{made}").search_experiments(max_results=1)
            if not (database.exists() and database.stat().st_size):  # MLflow's own UI takes no lock.
                made.replace(database)
    except Exception as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise BadInput(
            f"{database} could not be made: {cause}. See that its disk has room and can be written to"
        ) from None


def _was_finished(database: Path) -> bool:
    """Return whether a SQLite store was made completely. MLflow's last step in that is to add its default experiment."""
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=30)) as store:
            has_table = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'").fetchone()
            return bool(has_table and store.execute("SELECT 1 FROM experiments").fetchone())
    except sqlite3.OperationalError:  # It is busy, or out of reach, which says nothing of what it holds.
        raise
    except sqlite3.DatabaseError as error:
        raise BadInput(f"{database} is damaged: {error}. Move it away, and a new one is made") from None


def _follow_a_move(database: Path, recorded: str, artifacts: Path) -> None:
    """If the project has moved, rewrite the store's paths of artifacts to their new place.

    MLflow stores absolute paths and has no call to change them, so a moved project would lose its artifacts.
    """
    old = Path(unquote(urlparse(recorded).path))
    has_moved = recorded.startswith("file:") and old.parts[-2:] == artifacts.parts[-2:] and not old.exists()
    if not (has_moved and artifacts.exists()):
        return
    if not mlflow.__version__.startswith(_TESTED_TABLES):
        tell(
            f"This project has moved, and MLflow {mlflow.__version__} still looks for its artifacts in {old}. "
            f"Make that a link to {artifacts}, or log each run to a new store with macml-train log=RUN_DIR."
        )
        return
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as store, store:
        for table, column in _ARTIFACT_COLUMNS:
            store.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": recorded, "new": artifacts.as_uri()},
            )


def find_run(client: Any, experiment_id: str, key: str) -> Any:
    """Return the experiment's MLflow run that is tagged with this key of ours, or None."""
    return next(iter(client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{key}'")), None)


def take_run(
    client: Any,
    experiment_id: str,
    key: str,
    began: float,
    name: str,
    tags: dict[str, str],
    *,
    may_rename: bool = False,
) -> Any:
    """Return the MLflow run with this key, creating it if need be, marked as running under this process.

    With `may_rename`, a new run whose name would read like another's gets a number in front.
    """
    run = find_run(client, experiment_id, key)
    if run is None:
        tags = {_KEY_TAG: key, SUPERVISOR_TAG: this_process(), **tags}
        name = _distinct_name(client, experiment_id, name) if may_rename else name
        return client.create_run(experiment_id, int(began * 1000), tags, name)
    client.set_tag(run.info.run_id, SUPERVISOR_TAG, this_process())
    client.update_run(run.info.run_id, status="RUNNING")
    return run


def _distinct_name(client: Any, experiment_id: str, name: str) -> str:
    """Return the name, with a number in front if the UI's table could not tell it from an earlier run's."""
    start = name[:_SHOWN_CHARACTERS]
    # "_" matches any character, so the user's text never becomes part of the query.
    pattern = re.sub(r"[^A-Za-z0-9 ]", "_", start)
    similar = all_pages(client.search_runs, [experiment_id], f"attributes.run_name LIKE '%{pattern}%'")
    taken = {run.info.run_name[:_SHOWN_CHARACTERS] for run in similar}
    names = itertools.chain([name], (f"({number}) {name}" for number in itertools.count(2)))
    return next(each for each in names if each[:_SHOWN_CHARACTERS] not in taken)


def end_run(client: Any, run_id: str, status: str, ended_ms: int | None) -> None:
    """End a run with one of our statuses, and take off the tag that names this process as its owner."""
    client.set_terminated(run_id, STATUSES[status], ended_ms)
    with contextlib.suppress(mlflow.MlflowException):  # An earlier try has taken it off.
        client.delete_tag(run_id, SUPERVISOR_TAG)


def end_orphaned_runs(client: Any, script_has_ended: bool = False) -> None:
    """Mark as KILLED the runs whose supervisor is gone, and those that a script's killed attempts began."""
    experiments = [experiment.experiment_id for experiment in all_pages(client.search_experiments)]
    is_local = sqlite_file(client.tracking_uri) is not None
    for run in all_pages(client.search_runs, experiments, "attributes.status = 'RUNNING'"):
        script = run.data.tags.get(SCRIPT_TAG)
        if is_gone(run.data.tags.get(SUPERVISOR_TAG) or script, is_local) or (
            script_has_ended and script == this_process()
        ):
            client.set_terminated(run.info.run_id, "KILLED")


def all_pages(search: Any, *arguments: Any) -> list[Any]:
    """Call a paged MLflow search until it has no more pages, and return all the results."""
    page = search(*arguments)
    found = list(page)
    while page.token:
        page = search(*arguments, page_token=page.token)
        found += page
    return found
