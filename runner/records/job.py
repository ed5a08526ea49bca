"""What to run, and under which rules. Stored in the run folder, so that a run can be resumed."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macml.configs.supervision import CheckpointSettings, Fallback, Mlflow, Monitor


@dataclass(frozen=True)
class Entry:
    """What a kind of job may do."""

    from_config: bool = False
    """Its arguments are a resolved config, so a resume may add epochs, and its model can predict."""
    owns_its_process: bool = False
    """The user's program: it has our stdout, may end by `os._exit`, and may call MLflow itself."""
    puts_files_back: bool = False
    """A restart runs the user's code again, which must meet the disk as it first did."""
    imports_keras_itself: bool = False
    """Its worker does not import TensorFlow ahead of it, so the job chooses the back end."""
    has_report: bool = True
    keeps_the_machine_awake: bool = True
    most_restarts: int | None = None
    """Unless `fallback.max_restarts` is set."""


ENTRIES = {
    "train": Entry(from_config=True),
    # What a script does outside `fit` is done again at each restart.
    "script": Entry(owns_its_process=True, puts_files_back=True, imports_keras_itself=True, most_restarts=10),
    "function": Entry(puts_files_back=True),
    "torch_function": Entry(puts_files_back=True, imports_keras_itself=True),
    "predict": Entry(has_report=False),
    "serve": Entry(has_report=False, keeps_the_machine_awake=False),
    "fingerprints": Entry(has_report=False),
    "probes": Entry(has_report=False),
    "torch_probes": Entry(has_report=False, imports_keras_itself=True),
}


SETTINGS = ("device", "debug", "fallback", "monitor", "checkpoint", "mlflow")
SWEEP_TAG = "macml.sweep"


@dataclass(frozen=True)
class Settings:
    """The config keys that every kind of job shares."""

    device: str = "auto"
    debug: bool = False
    fallback: Fallback = field(default_factory=Fallback)
    monitor: Monitor = field(default_factory=Monitor)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    mlflow: Mlflow = field(default_factory=Mlflow)

    @property
    def is_strict(self) -> bool:
        """Whether work that no check can cover must leave the GPU. Each of these settings says otherwise."""
        fallback = self.fallback
        return (
            fallback.strict
            and fallback.parity
            and fallback.enabled
            and self.device != "gpu"
            and not self.debug
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Settings:
        """Pick the shared keys out of a resolved config."""
        return cls(
            device=config.get("device", "auto"),
            debug=config.get("debug", False),
            fallback=Fallback(**config.get("fallback", {})),
            monitor=Monitor(**config.get("monitor", {})),
            checkpoint=CheckpointSettings(**config.get("checkpoint", {})),
            mlflow=Mlflow(**config.get("mlflow", {})),
        )


@dataclass(frozen=True)
class Job:
    """One piece of work for a worker, with the settings under which it is supervised."""

    entry: str
    """The module of `macml.runner.worker.entries` whose `run(arguments, guard)` does the work."""
    arguments: dict[str, Any]
    """Plain JSON values. For a config job, the resolved config."""
    name: str
    settings: Settings = field(default_factory=Settings)
    directory: str = field(default_factory=lambda: str(Path.cwd()))
    """Where the worker runs, and imports the user's modules from."""
    traits: dict[str, str] = field(default_factory=dict)
    """What remembered remedies are keyed by: `family` (the model's code, whatever its sizes), `model` (with
    them), `optimizer` (its class), `data` and `batch_size`. Remedies that need a missing one are not kept."""
    tags: dict[str, str] = field(default_factory=dict)
    """Further tags for the MLflow run."""

    @property
    def kind(self) -> Entry:
        """What this kind of job may do."""
        return ENTRIES.get(self.entry, Entry())

    @property
    def may_share_a_worker(self) -> bool:
        """Whether one worker may run this job after others. The user's own code may keep state in its modules."""
        return self.kind.from_config and _is_all_ours(self.arguments)

    def moved_to(self, directory: str) -> Job:
        """Return the same job in a project folder that has moved, or in its copy on another machine."""
        record = rebased(self.to_json(), self.directory, directory)
        return Job.from_json({**record, "directory": directory})

    def to_json(self) -> dict[str, Any]:
        """Return the job as plain values."""
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Job:
        """Rebuild a job from the plain values that `to_json` gave."""
        known = {f.name: record[f.name] for f in dataclasses.fields(cls) if f.name in record}
        return cls(**{**known, "settings": Settings.from_config(record["settings"])})


def code_trait(name: str, code: bytes, argv: Sequence[str] | None = None) -> str:
    """Return what a job of the user's code is known by: its name, and a digest of its code and any arguments."""
    command = b"" if argv is None else " ".join([name, *argv]).encode()
    return f"{name}@{hashlib.sha256(code + command).hexdigest()[:12]}"


def rebased(value: Any, old: str, new: str) -> Any:
    """Return plain values with each path or SQLite URI inside the folder `old` led into `new`."""
    if isinstance(value, dict):
        return {key: rebased(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [rebased(item, old, new) for item in value]
    for scheme in ("", "sqlite:///"):
        if isinstance(value, str) and f"{value}/".startswith(f"{scheme}{old}/"):
            return scheme + new + value.removeprefix(scheme + old)
    return value


def _is_all_ours(config: Any) -> bool:
    """Return whether every `_target_` in a config is macml's or Keras's, and loads no saved model."""
    if isinstance(config, dict):
        target = str(config.get("_target_") or "macml.")
        is_ours = target.startswith(("macml.", "keras.")) and target != "macml.runner.models.saved.build"
        return is_ours and all(map(_is_all_ours, config.values()))
    return not isinstance(config, list) or all(map(_is_all_ours, config))
