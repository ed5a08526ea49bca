"""Lays out the files of a logged model in a folder, and tries one that carries code in a fresh process."""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from macml.runner import codec
from macml.runner.codec.description import Description
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.run_folder import our_file
from macml.runner.records.story import Story
from macml.runner.records.trained_run import description_of
from macml.runner.tracking.mlflow import signatures
from macml.runner.tracking.mlflow.store import mlflow

FORMAT = 3
_LINUX_ON_X86 = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"
_TRIAL_SECONDS = 600


class StagedModel:
    """A run's model in a folder, as MLflow stores it, all but the `MLmodel` file that names its place in the store."""

    def __init__(self, staged: Path, job: Job, folder: Path, story: Story) -> None:
        """Copy the model of the run in `folder` into the empty folder `staged`, with its loader and requirements."""
        assert story.exported is not None and story.applied is not None
        self.folder = staged
        self._tried_batch = our_file(folder, file_names.TRIED_BATCH)
        definitions = story.exported.details.get("definitions", {})
        self.carries_code = bool(definitions.get("names"))
        versions = story.applied.versions
        description = description_of(folder) if job.kind.from_config else None
        signature, example = (
            signatures.of_raw_input(description)
            if description
            else signatures.of_arrays(story.exported.details)
        )
        self.metadata = mlflow.models.Model(signature=signature)
        _write_data(staged / "data", folder, description, versions, self.carries_code)
        self._package = _write_codec(staged / "code")
        requirements = _list_requirements(versions, description, definitions.get("libraries", ()))
        _add_keras_flavor(self.metadata, staged / "data", versions)
        self.metadata.add_flavor(
            "python_function",
            loader_module=f"{self._package}.pyfunc",
            code="code",
            data="data",
            python_version=platform.python_version(),
            env=_write_environments(staged, requirements),
        )
        mlflow.models.utils._save_example(self.metadata, example, str(staged))

    def write_metadata(self, run_id: str, location: str, model_id: str | None = None) -> None:
        """Write the `MLmodel` file, for a model of this run that will lie at this location in the store."""
        self.metadata.run_id = run_id
        self.metadata.artifact_path = location
        self.metadata.model_id = model_id
        self.metadata.save(str(self.folder / "MLmodel"))

    def find_problem(self, while_waiting: Callable[[], None]) -> str | None:
        """Load the model in a fresh process, and return why it is not the trained model, or None if it is."""
        if not self._tried_batch.exists():
            return f"{self._tried_batch.name} is gone, so its predictions cannot be compared with the trained model's"
        arguments = [str(self.folder), self._package, str(self._tried_batch)]
        line = [sys.executable, "-B", "-m", "macml.runner.worker.try_logged_model", *arguments]
        deadline = time.monotonic() + _TRIAL_SECONDS
        # In an empty folder, where the model cannot lean on the project's files.
        with (
            tempfile.TemporaryDirectory() as elsewhere,
            subprocess.Popen(
                line,
                cwd=elsewhere,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as process,
        ):
            while time.monotonic() < deadline:
                while_waiting()
                try:
                    printed = process.communicate(timeout=1)[0].decode(errors="replace")
                except subprocess.TimeoutExpired:
                    continue
                last_line = printed.strip().rpartition("\n")[2] if process.returncode == 1 else ""
                return (last_line or "it crashes a fresh process") if process.returncode else None
            process.kill()
        return f"a new process did not finish predicting with it within {_TRIAL_SECONDS // 60} minutes"


def _backend(versions: dict[str, str]) -> str:
    """Return the back end that trained the model: "torch" or "tensorflow"."""
    return "torch" if "torch" in versions else "tensorflow"


def _keras_module(versions: dict[str, str]) -> str:
    """Return the Keras that trained the model. Keras 2 ended at 2.15, and lives on as `tf_keras`."""
    major, minor = map(int, versions["keras"].split(".")[:2])
    return "tf_keras" if major == 2 and minor > 15 else "keras"


def _write_data(
    data: Path, folder: Path, description: Description | None, versions: dict[str, str], carries_code: bool
) -> None:
    """Copy the model, its `inputs.json` and its definitions into the data folder, and describe them in `code.json`."""
    data.mkdir()
    record = {"format": FORMAT, "keras": _keras_module(versions), "backend": _backend(versions)}
    names = [file_names.MODEL, file_names.INPUTS] if description else [file_names.MODEL]
    if carries_code:
        names.append(file_names.DEFINITIONS)
        record["python"] = platform.python_version()
    for name in names:
        shutil.copyfile(our_file(folder, name), data / name)
    (data / "code.json").write_text(json.dumps(record), encoding="utf-8")


def _write_codec(folder: Path) -> str:
    """Copy the codec into `folder` and return its name, which follows its content so that two can share a process."""
    sources = {path.name: path.read_bytes() for path in sorted(Path(codec.__file__).parent.glob("*.py"))}
    package = f"codec_{hashlib.sha256(b''.join(sources.values())).hexdigest()[:12]}"
    (folder / package).mkdir(parents=True)
    for name, source in sources.items():
        (folder / package / name).write_bytes(source)
    return package


def _add_keras_flavor(model: Any, data: Path, versions: dict[str, str]) -> None:
    """Add the flavor by which MLflow loads the bare Keras model.

    Its Keras loader needs Keras 3, and its TensorFlow loader reads Keras 2.
    """
    version = versions["keras"]
    (data / "keras_module.txt").write_text(_keras_module(versions))
    if version.startswith("2."):
        (data / "save_format.txt").write_text("keras")
        model.add_flavor(
            "tensorflow", data="data", keras_version=version, model_type="keras", save_format="keras"
        )
    else:
        model.add_flavor("keras", data="data", keras_version=version, keras_backend=_backend(versions))


def _list_requirements(
    versions: dict[str, str], description: Description | None, libraries: Collection[str]
) -> list[str]:
    """Return the pinned pip requirements, without tensorflow-metal, since the model computes on the CPU."""
    names = {"mlflow", "numpy", "pandas", "pillow", "pyarrow"}
    if any(token.startswith("##") for token in (description or {}).get("encoding", {}).get("vocabulary", ())):
        names.add("tokenizers")
    if others := set(libraries) - {"keras", "tf_keras", _backend(versions), "mlflow"}:
        providers = metadata.packages_distributions()
        names |= {name.lower() for library in others for name in providers.get(library, ())}
    if _backend(versions) == "torch":
        of_backend = [f"torch=={versions['torch'].partition('+')[0]}"]
    else:
        of_backend = [
            f"tensorflow-cpu=={versions['tensorflow']}; {_LINUX_ON_X86}",
            f"tensorflow=={versions['tensorflow']}; {_ELSEWHERE}",
        ]
    return [
        *of_backend,
        f"{_keras_module(versions).replace('_', '-')}=={versions['keras']}",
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
