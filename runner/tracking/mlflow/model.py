"""Logs `model.keras` as an MLflow model. `mlflow.keras` would import TensorFlow to do the same."""

from __future__ import annotations

import platform
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from macml.callbacks.events import Tracked
from macml.runner.records.story import Story
from macml.runner.tracking.mlflow.store import mlflow

_EXPORT_TAG = "macml.exported"


def log_model(client: Any, run: Tracked, model_file: Path, story: Story) -> None:
    assert story.exported is not None and story.applied is not None
    stamp = str(story.exported.time)
    for known in client.search_logged_models([run.experiment_id], f"source_run_id = '{run.run_id}'"):
        if known.tags.get(_EXPORT_TAG) == stamp and str(known.status) == "READY":
            return
    logged = client.create_logged_model(run.experiment_id, "model", run.run_id, tags={_EXPORT_TAG: stamp})
    with tempfile.TemporaryDirectory() as scratch:
        description = mlflow.models.Model(
            artifact_path=logged.artifact_location,
            run_id=run.run_id,
            model_id=logged.model_id,
            signature=_signature(story.exported.details),
        )
        _write_flavors(Path(scratch), description, model_file, story.applied.versions)
        client.log_model_artifacts(logged.model_id, scratch)
    client.log_outputs(
        run.run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, story.attempts[-1].last_step)]
    )
    client.finalize_logged_model(logged.model_id, "READY")


def _write_flavors(folder: Path, description: Any, model_file: Path, versions: dict[str, str]) -> None:
    data = folder / "data"
    data.mkdir()
    shutil.copyfile(model_file, data / "model.keras")
    (data / "keras_module.txt").write_text("keras")
    # MLflow's Keras loader needs Keras 3, and its TensorFlow loader reads Keras 2.
    if versions["keras"].startswith("2."):
        loader, keras_flavor = "tensorflow", {"model_type": "keras", "save_format": "keras"}
        (data / "save_format.txt").write_text("keras")
    else:
        loader, keras_flavor = "keras", {"keras_backend": "tensorflow"}
    description.add_flavor(loader, data="data", keras_version=versions["keras"], **keras_flavor)
    python = platform.python_version()
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    location = {"data": "data"} if loader == "tensorflow" else {}
    description.add_flavor(
        "python_function",
        loader_module=f"mlflow.{loader}",
        python_version=python,
        env=environments,
        **location,
    )
    description.save(str(folder / "MLmodel"))
    requirements = [
        f"{name}=={version}" for name, version in {"mlflow": mlflow.__version__, **versions}.items()
    ]
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    conda = {"name": "mlflow-env", "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / environments["conda"]).write_text(yaml.safe_dump(conda))
    (folder / environments["virtualenv"]).write_text(yaml.safe_dump(virtualenv))


def _signature(details: dict[str, Any]) -> Any:
    def schema(specs: tuple[dict[str, Any], ...]) -> Any:
        return mlflow.types.Schema(
            [
                mlflow.types.TensorSpec(
                    np.dtype({"string": "str", "bfloat16": "float32"}.get(spec["dtype"], spec["dtype"])),
                    [-1, *(-1 if size is None else size for size in spec["shape"][1:])],
                    spec["name"] if len(specs) > 1 else None,
                )
                for spec in specs
            ]
        )

    if not (details.get("inputs") and details.get("outputs")):
        return None
    return mlflow.models.ModelSignature(schema(details["inputs"]), schema(details["outputs"]))
