"""From a trained run to a job that predicts with it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from macml.configs.spelling import suggestion
from macml.configs.supervision import Mlflow
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import tidy, unquoted
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records import file_names
from macml.runner.records.exported_model import holds_an_export, read_export
from macml.runner.records.job import Job, Settings
from macml.runner.records.run_folder import our_file, stored_job, story_of
from macml.runner.records.trained_run import description_for_predicting, run_in

READING_KEYS = [
    f"data.{key}"
    for key in ("delimiter", "decimal", "encoding", "header_row", "date_format", "sheet", "missing")
]


def prediction_job(entry: str, run: str | os.PathLike[str], overrides: list[str], **arguments: Any) -> Job:
    """Build the job that predicts with a finished run's model. Raises BadInput if the run has none."""
    folder = run_in(existing_path("run", os.fspath(run)))
    trained = _exported_job(folder) if holds_an_export(folder) else stored_job(folder)
    candidates = [file_names.MODEL, *([file_names.WEIGHTS] if trained.kind.from_config else [])]
    model = next((path for name in candidates if (path := our_file(folder, name)).exists()), None)
    if model is None or (trained.kind.from_config and not (folder / file_names.INPUTS).exists()):
        if holds_an_export(folder) or story_of(folder).status == "finished":
            raise BadInput(f"{folder} has no {file_names.MODEL}. It was never written, or has been deleted.")
        raise BadInput(f"{folder} has no model yet. Finish the run with: macml-train resume={folder}")
    uses_torch = (
        "torch" in read_export(folder).versions if holds_an_export(folder) else story_of(folder).uses_torch
    )
    if uses_torch:
        raise BadInput(
            f"The model in {folder} was trained on PyTorch, and macml-predict runs only on TensorFlow. Load its "
            f"{file_names.MODEL} with keras.models.load_model instead."
        )
    description_for_predicting(folder)
    own = [item for item in overrides if entry == "predict" and item.lstrip("+").startswith("data.")]
    if own:
        arguments["data"] = _reading_keys(own)
    job = Job(
        entry,
        {
            "run": str(folder),
            "model_written": model.stat().st_mtime_ns,
            "config": trained.arguments if trained.kind.from_config else None,
            **arguments,
        },
        f"predictions of {trained.name}",
        Settings(mlflow=Mlflow(enabled=False)),
        # The user's own layers are imported from where they were trained, if that is still there.
        directory=trained.directory if Path(trained.directory).is_dir() else str(Path.cwd()),
        traits={**trained.traits, "optimizer": "none", "batch_size": str(arguments.get("batch_size"))},
    )
    return with_overrides(job, [item for item in overrides if item not in own])


def _exported_job(folder: Path) -> Job:
    """Return what stands for the training job of an exported model, which has no config and no project."""
    return Job("export", {}, read_export(folder).name)


def _reading_keys(overrides: list[str]) -> dict[str, Any]:
    """Parse the `data.` overrides that say how a prediction's input file is read. Raises BadInput."""
    keys: dict[str, Any] = {}
    for item in overrides:
        key, _, value = item.lstrip("+").partition("=")
        if key not in READING_KEYS:
            raise BadInput(f"{key} is not a setting of a prediction.{suggestion(key, READING_KEYS)}")
        keys[key.removeprefix("data.")] = (
            None if value == "null" else _marks(item) if key == "data.missing" else unquoted(value)
        )
    if keys.get("decimal") not in (None, ".", ","):
        raise BadInput(f"data.decimal must be . or a comma, not {keys['decimal']}.")
    if (row := keys.get("header_row")) is not None:
        if not row.isdecimal():
            raise BadInput(f"data.header_row must be a whole number, not {row}.")
        keys["header_row"] = int(row)
    return keys


def _marks(item: str) -> list[str]:
    """Parse the list in a `data.missing=` override. Raises BadInput."""
    with contextlib.suppress(HydraException):
        override = OverridesParser.create().parse_override(tidy([item])[0])
        if isinstance(marks := override.value(), list):
            return list(map(str, marks))
    raise BadInput("data.missing must be a list, as in 'data.missing=[-200,***]'.")
