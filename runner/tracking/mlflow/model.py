"""Logs a run's model as one that stands alone. MLflow's own `log_model` would import TensorFlow to do so."""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from macml.callbacks.events import Tracked
from macml.runner import codec
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.notices import tell
from macml.runner.records.run_folder import our_file
from macml.runner.records.story import Story
from macml.runner.records.trained_run import description_of
from macml.runner.tracking.mlflow import signatures
from macml.runner.tracking.mlflow.own_code import OwnCode, own_code
from macml.runner.tracking.mlflow.store import mlflow

FORMAT = 2
_EXPORT_TAG = "macml.exported"
_LINUX_ON_X86 = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def logged_models(client: Any, run: Tracked) -> list[Any]:
    """Return the logged models of an MLflow run that are whole, the latest first."""
    found = client.search_logged_models([run.experiment_id], f"source_run_id = '{run.run_id}'")
    ready = (model for model in found if str(model.status) == "READY")
    return sorted(ready, key=lambda model: model.creation_timestamp, reverse=True)


def log_model(client: Any, run: Tracked, job: Job, folder: Path, story: Story) -> None:
    """Log a run's exported model to MLflow with its code, signature and requirements, unless this export is
    logged already.
    """
    assert story.exported is not None and story.applied is not None
    code = own_code(job, our_file(folder, file_names.MODEL))
    stamp = " ".join([str(story.exported.time), f"format {FORMAT}", *code.secret])
    if any(known.tags.get(_EXPORT_TAG) == stamp for known in logged_models(client, run)):
        return
    description = description_of(folder) if job.kind.from_config else None
    signature, example = (
        signatures.of_raw_input(description) if description else signatures.of_arrays(story.exported.details)
    )
    logged = client.create_logged_model(run.experiment_id, "model", run.run_id, tags={_EXPORT_TAG: stamp})
    model = mlflow.models.Model(
        artifact_path=logged.artifact_location,
        run_id=run.run_id,
        model_id=logged.model_id,
        signature=signature,
    )
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch)
        versions = story.applied.versions
        _write_data(staged / "data", folder, description, code)
        loader = _write_code(staged / "code", code)
        environments = _write_environments(staged, _requirements(versions, description, code))
        _add_keras_flavor(model, staged / "data", versions["keras"])
        model.add_flavor(
            "python_function",
            loader_module=loader,
            code="code",
            data="data",
            python_version=platform.python_version(),
            env=environments,
        )
        mlflow.models.utils._save_example(model, example, scratch)
        model.save(str(staged / "MLmodel"))
        client.log_model_artifacts(logged.model_id, scratch)
    client.log_outputs(
        run.run_id, [mlflow.entities.LoggedModelOutput(logged.model_id, story.attempts[-1].last_step)]
    )
    client.finalize_logged_model(logged.model_id, "READY")
    for sentence in code.sentences:
        tell(sentence)


def _write_data(data: Path, folder: Path, description: dict[str, Any] | None, code: OwnCode) -> None:
    """Copy the model and its `inputs.json` into the logged model's data folder, and list its modules in `code.json`."""
    data.mkdir()
    names = [file_names.MODEL, file_names.INPUTS] if description else [file_names.MODEL]
    for name in names:
        shutil.copyfile(our_file(folder, name), data / name)
    record = {"format": FORMAT, "imports": code.imports, "carried": list(code.carried)}
    (data / "code.json").write_text(json.dumps(record), encoding="utf-8")


def _write_code(folder: Path, code: OwnCode) -> str:
    """Copy the codec and the user's carried modules into `folder`, and return the name of the loader's module.

    The codec is named by its content, so that two versions can share a process.
    """
    sources = {path.name: path.read_bytes() for path in sorted(Path(codec.__file__).parent.glob("*.py"))}
    package = f"codec_{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}"
    files = [*((Path(package, name), source) for name, source in sources.items()), *code.carried.values()]
    for path, source in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source)
    return f"{package}.pyfunc"


def _add_keras_flavor(model: Any, data: Path, version: str) -> None:
    """Add the flavor by which MLflow loads the bare Keras model.

    Its Keras loader needs Keras 3, and its TensorFlow loader reads Keras 2.
    """
    (data / "keras_module.txt").write_text("keras")
    if version.startswith("2."):
        (data / "save_format.txt").write_text("keras")
        model.add_flavor(
            "tensorflow", data="data", keras_version=version, model_type="keras", save_format="keras"
        )
    else:
        model.add_flavor("keras", data="data", keras_version=version, keras_backend="tensorflow")


def _requirements(versions: dict[str, str], description: dict[str, Any] | None, code: OwnCode) -> list[str]:
    """Return the logged model's pinned pip requirements.

    They leave out tensorflow-metal, since the model computes on the CPU.
    """
    names = {"mlflow", "numpy", "pandas", "pillow", "pyarrow"}
    if any(token.startswith("##") for token in (description or {}).get("encoding", {}).get("vocabulary", ())):
        names.add("tokenizers")
    if libraries := code.libraries - {"keras", "tensorflow", "mlflow"}:
        providers = metadata.packages_distributions()
        names |= {name.lower() for library in libraries for name in providers.get(library, ())}
    return [
        f"tensorflow-cpu=={versions['tensorflow']}; {_LINUX_ON_X86}",
        f"tensorflow=={versions['tensorflow']}; {_ELSEWHERE}",
        f"keras=={versions['keras']}",
        *(f"{name}=={metadata.version(name).partition('+')[0]}" for name in sorted(names)),
    ]


def _write_environments(folder: Path, requirements: list[str]) -> dict[str, str]:
    """Write `requirements.txt` and the conda and virtualenv files, and return the names of those two."""
    python = platform.python_version()
    files = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    conda = {"name": "mlflow-env", "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / files["conda"]).write_text(yaml.safe_dump(conda))
    (folder / files["virtualenv"]).write_text(yaml.safe_dump(virtualenv))
    return files
