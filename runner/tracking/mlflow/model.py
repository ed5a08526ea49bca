"""Logs a run's model as one that stands alone. MLflow's own `log_model` would import TensorFlow to do so."""

from __future__ import annotations

import contextlib
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from macml.callbacks.events import Tracked
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.notices import tell
from macml.runner.records.run_folder import our_file
from macml.runner.records.story import Story
from macml.runner.tracking.mlflow import model_page
from macml.runner.tracking.mlflow.logged_copies import EXPORT_TAG
from macml.runner.tracking.mlflow.staging import FORMAT, StagedModel
from macml.runner.tracking.mlflow.store import mlflow

_NOT_LOGGED_TAG = "model_not_logged"
_NAME = "model"


def logged_models(client: Any, run: Tracked) -> list[Any]:
    """Return the logged models of an MLflow run that are whole, the latest first."""
    ready = (model for model in _search(client, run) or () if str(model.status) == "READY")
    return sorted(ready, key=lambda model: model.creation_timestamp, reverse=True)


def log_model(
    client: Any, run: Tracked, job: Job, folder: Path, story: Story, while_waiting: Callable[[], None]
) -> None:
    """Log a run's exported model, unless it is logged already or would not give the trained model's answers.

    `while_waiting` is called every second while a model that carries code is tried in a fresh process.
    """
    assert story.exported is not None
    if not our_file(folder, file_names.MODEL).exists():  # `macml clean` has freed it.
        return
    stamp = f"{story.exported.time} format {FORMAT}"
    present = _search(client, run)
    _delete_unfinished(client, present or [])
    if present is None:
        stamps = [client.get_run(run.run_id).data.tags.get(EXPORT_TAG, "")]
    else:
        stamps = [model.tags.get(EXPORT_TAG, "") for model in present if str(model.status) == "READY"]
    if stamp in stamps:
        return
    definitions = story.exported.details.get("definitions")
    if definitions is None and (own := _list_own_objects(our_file(folder, file_names.MODEL))):
        if not any(stamps):  # What an earlier release has logged of it stays.
            _refuse(
                client, run, f"this run is from an earlier release, which did not store the code of {own[0]}"
            )
        return
    if definitions and "problem" in definitions:
        _refuse(client, run, definitions["problem"])
        return
    with tempfile.TemporaryDirectory() as scratch:
        staged = StagedModel(Path(scratch), job, folder, story)
        if staged.carries_code and (problem := staged.find_problem(while_waiting)):
            _refuse(client, run, f"{problem}. {_advise(definitions or {})}")
            return
        if present is None:
            _upload_as_artifact(client, run, staged, stamp)
        else:
            tags = {EXPORT_TAG: stamp} | model_page.model_tags(client, run, job, folder, story)
            _upload(client, run, staged, tags, story)
    if definitions and definitions["names"]:
        tell(f"The logged model carries the definitions of {', '.join(definitions['names'])}.")


def _search(client: Any, run: Tracked) -> list[Any] | None:
    """Return a run's logged models, whole or not, or None if the server is of MLflow 2 and has no such thing."""
    try:
        return list(client.search_logged_models([run.experiment_id], f"source_run_id = '{run.run_id}'"))
    except mlflow.MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND" or error.get_http_status_code() in (404, 405, 501):
            return None
        raise


def _delete_unfinished(client: Any, models: list[Any]) -> None:
    """Delete our own logged models whose upload never ended. MLflow cannot resolve `runs:/ID/model` beside one."""
    for model in models:
        if str(model.status) != "READY" and EXPORT_TAG in model.tags:
            client.delete_logged_model(model.model_id)


def _upload(client: Any, run: Tracked, staged: StagedModel, tags: dict[str, str], story: Story) -> None:
    """Store the model as a logged model of MLflow 3, and make it an output of the run."""
    logged = client.create_logged_model(run.experiment_id, _NAME, run.run_id, tags=tags)
    try:
        staged.write_metadata(run.run_id, logged.artifact_location, logged.model_id)
        client.log_model_artifacts(logged.model_id, str(staged.folder))
        model_page.link_metrics(client, run, logged.model_id, story)
    except Exception:
        with contextlib.suppress(Exception):  # If the store is down, the next try deletes it.
            client.delete_logged_model(logged.model_id)
        raise
    step = story.attempts[-1].last_step
    client.log_outputs(run.run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, step)])
    client.finalize_logged_model(logged.model_id, "READY")


def _upload_as_artifact(client: Any, run: Tracked, staged: StagedModel, stamp: str) -> None:
    """Store the model among the run's artifacts, where MLflow 2 looks for `runs:/ID/model`."""
    staged.write_metadata(run.run_id, _NAME)
    client.log_artifacts(run.run_id, str(staged.folder), _NAME)
    client.set_tag(run.run_id, EXPORT_TAG, stamp)


def _refuse(client: Any, run: Tracked, reason: str) -> None:
    """Say on the screen and in a tag why the model is not logged."""
    client.set_tag(run.run_id, _NOT_LOGGED_TAG, reason.partition(":")[0])  # The rest may quote the data.
    tell(f"The model is not logged to MLflow: {reason.rstrip('.')}. model.keras is in the run folder.")


def _advise(definitions: dict[str, Any]) -> str:
    """Return what to change so that a model which failed its trial could be logged."""
    if definitions.get("has_blanks"):
        return "Its code reads the training data or a secret, which stay out of MLflow. Give it only the values it needs"
    return "Give each layer a get_config that returns all it needs"


def _list_own_objects(model_file: Path) -> list[str]:
    """Return the names of the classes and functions in a saved model's config that are not Keras's."""
    with zipfile.ZipFile(model_file) as archive:
        return sorted(set(_find_own_objects(json.loads(archive.read("config.json")))))


def _find_own_objects(node: Any) -> Iterator[str]:
    """Yield the name of each object in a part of a model's config that is not from Keras."""
    if isinstance(node, dict):
        if "module" in node and "class_name" in node and (node["module"] or "").partition(".")[0] != "keras":
            yield str(node["config" if node["class_name"] == "function" else "class_name"])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _find_own_objects(child)
