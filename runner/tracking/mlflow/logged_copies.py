"""Finds the copies of a run's model in MLflow, so that `macml clean` can free them.

Copies are found only by way of their run folder, so one whose folder is gone is never touched. MLflow is imported only
if some run was logged.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from macml.runner.errors import BadInput
from macml.runner.records.catalog import size_of
from macml.runner.records.story import Story
from macml.runner.tracking.mlflow.locations import as_problem, sqlite_file

EXPORT_TAG = "macml.exported"


class StoreUnreadable(Exception):
    """An MLflow store cannot be asked about its models."""


@dataclass(frozen=True)
class LoggedCopy:
    """One model that macml has logged."""

    client: Any
    model_id: str
    location: Path | str
    """Its folder in a local store, or else the URI of its files on a server."""
    bytes: int

    def delete(self) -> None:
        """Delete the model's files and its record. Raises BadInput if the store refuses."""
        try:
            # From here on MLflow does not offer it as a model, and the next clean still finds it.
            self.client.finalize_logged_model(self.model_id, "FAILED")
            if not isinstance(self.location, Path):
                _repository(self.client, self.location).delete_artifacts()
            elif self.location.exists():
                shutil.rmtree(self.location)
            self.client.delete_logged_model(self.model_id)
        except Exception as error:  # Each kind of store fails in its own way.
            raise BadInput(f"its copy in MLflow cannot be deleted ({as_problem(error)})") from None


class LoggedModels:
    """Answers questions about runs' logged models, and opens each store once."""

    def __init__(self) -> None:
        self._stores: dict[str, tuple[Any, list[Any]] | StoreUnreadable] = {}

    def is_registered(self, story: Story, tracking_uri: str | None) -> bool:
        """Return whether the model registry has a version of the run's model. Raises StoreUnreadable."""
        if (store := self._open(story, tracking_uri)) is None or story.tracked is None:
            return False
        client, versions = store
        keys = [story.tracked.run_id, *(model.model_id for model in _search(client, story))]
        references = [f"{one.run_id} {one.source} {getattr(one, 'model_id', '')}" for one in versions]
        return any(key in reference for key in keys for reference in references)

    def copies_of(self, story: Story, tracking_uri: str | None) -> list[LoggedCopy]:
        """Return the copies of the run's model that macml has logged. Raises StoreUnreadable."""
        if (store := self._open(story, tracking_uri)) is None:
            return []
        client = store[0]
        database = sqlite_file(client.tracking_uri)
        copies = []
        for model in _search(client, story):
            if EXPORT_TAG not in model.tags:
                continue
            if database is None:
                size = _size_on_a_server(client, model.artifact_location)
                copies.append(LoggedCopy(client, model.model_id, model.artifact_location, size))
                continue
            folder = Path(unquote(urlparse(model.artifact_location).path))
            # A copied project's store still names the files of the original.
            if folder.is_relative_to(database.parent) and model.model_id in folder.parts:
                is_plain = folder.resolve() == database.parent.resolve() / folder.relative_to(database.parent)
                copies += (
                    [LoggedCopy(client, model.model_id, folder, size_of(str(folder)))] if is_plain else []
                )
        return copies

    def _open(self, story: Story, tracking_uri: str | None) -> tuple[Any, list[Any]] | None:
        """Return the client of the run's store with its registered versions, or None if it has no store."""
        if story.tracked is None or tracking_uri is None:
            return None
        database = sqlite_file(tracking_uri)
        if database is not None and not database.is_file():
            return None
        if tracking_uri not in self._stores:
            from macml.runner.tracking.mlflow import store

            try:
                client = store.mlflow.MlflowClient(tracking_uri, tracking_uri)
                self._stores[tracking_uri] = client, store.all_pages(client.search_model_versions)
            except Exception as error:  # Each kind of store fails in its own way.
                self._stores[tracking_uri] = StoreUnreadable(as_problem(error))
        if isinstance(opened := self._stores[tracking_uri], StoreUnreadable):
            raise opened
        return opened


def _search(client: Any, story: Story) -> list[Any]:
    """Return the logged models of a run, whole or not. Raises StoreUnreadable."""
    assert story.tracked is not None
    try:
        query = f"source_run_id = '{story.tracked.run_id}'"
        found = client.search_logged_models([story.tracked.experiment_id], query)
    except Exception as error:  # Each kind of store fails in its own way.
        raise StoreUnreadable(as_problem(error)) from None
    return [model for model in found if model.source_run_id == story.tracked.run_id]


def _repository(client: Any, uri: str) -> Any:
    """Return MLflow's access to the files at a server's URI."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


def _size_on_a_server(client: Any, uri: str, path: str | None = None) -> int:
    """Return the bytes of the files at a server's URI. Raises StoreUnreadable."""
    try:
        entries = _repository(client, uri).list_artifacts(path)
    except Exception as error:  # Each kind of store fails in its own way.
        raise StoreUnreadable(as_problem(error)) from None
    return sum(
        _size_on_a_server(client, uri, one.path) if one.is_dir else one.file_size or 0 for one in entries
    )
