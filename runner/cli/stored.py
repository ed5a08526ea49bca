"""`resume=` and `log=`, on the folder of a run or of a sweep."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from macml.configs.supervision import Mlflow
from macml.runner import launch
from macml.runner.api import runs
from macml.runner.api.notifying import Notifier
from macml.runner.errors import BadInput
from macml.runner.records.secrets import without_login
from macml.runner.records.sweep_folder import holds_a_sweep, stored_sweep
from macml.runner.tracking.mlflow.locations import absolute_uri, sqlite_file
from macml.runner.tracking.terminal.closing import short_path


def resume(folder: Path, overrides: list[str], notifier: Notifier) -> int:
    """Go on with the run or the sweep in a folder, and return the exit status."""
    if holds_a_sweep(folder):
        from macml.runner.sweep import command

        return command.resume(folder, overrides, notifier)
    return runs.resume(folder, overrides, notifier).exit_status


def log_again(folder: Path, overrides: list[str]) -> int:
    """Log a stored run or sweep to an MLflow store, print the outcome, and return the exit status."""
    is_sweep = holds_a_sweep(folder)
    store = _store(
        stored_sweep(folder).mlflow if is_sweep else launch.stored_job(folder).settings.mlflow, overrides
    )
    if is_sweep:
        from macml.runner.sweep import command

        problem = command.log_again(folder, store)
    else:
        problem = launch.log_again(folder, store)
    uri = without_login(str(store.tracking_uri))
    print(f"{uri} cannot be written to: {problem}" if problem else f"Logged {short_path(folder)} to {uri}.")
    return int(problem is not None)


def _store(before: Mlflow, overrides: list[str]) -> Mlflow:
    """Return the MLflow settings for `log=`: the stored ones, with the store and experiment that the overrides name."""
    chosen = {key: value.strip("'\"") for key, _, value in (item.partition("=") for item in overrides)}
    uri = chosen.pop("mlflow.tracking_uri", None)
    experiment = chosen.pop("mlflow.experiment", None)
    if chosen:
        raise BadInput(
            f"log= takes only mlflow.tracking_uri and mlflow.experiment, not {next(iter(chosen))}."
        )
    database = sqlite_file(before.tracking_uri or "")
    still_there = database is None or database.exists()
    uri = absolute_uri(uri or (before.tracking_uri if still_there else None))
    return replace(before, enabled=True, tracking_uri=uri, experiment=experiment or before.experiment)
