"""From a composed config to a job, and to a folder of its own."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from macml.runner.errors import BadInput
from macml.runner.jobs import config_checks, user_code
from macml.runner.jobs.composition import compose, tidy, unquoted
from macml.runner.jobs.config_checks import existing_path, swept_folds
from macml.runner.jobs.like import config_like
from macml.runner.jobs.unused_overrides import tell_of_unused_overrides
from macml.runner.records import file_names
from macml.runner.records.job import Job, Settings
from macml.runner.records.new_folders import (
    OF_A_CONFIG_JOB,
    clear_a_failed_start,
    create_folder,
    remove_unused,
)
from macml.runner.records.run_folder import store_job, stored_job
from macml.runner.records.trained_run import earlier_run, own_modules, run_in


def job_from_config(config: DictConfig, choices: dict[str, Any]) -> Job:
    """Check a composed config and build its job. `choices` names the option that Hydra took in each group."""
    arguments = config_checks.resolved(config)
    for key, target in user_code.targets(arguments):
        user_code.source_file(key, target)
    model = arguments["model"]
    data = arguments["data"]
    for group in ("model", "data", "optimizer"):
        if not arguments[group].get("_target_"):
            raise BadInput(f"This config needs {group}._target_=... as well.")
    if folder := earlier_run(arguments):
        model |= _keys_of_a_run(run_in(folder), model["imports"])
    shipped = model["_target_"].startswith("macml.")
    model_name = _label(model, choices.get("model")) if shipped else model["_target_"]
    data_name = (
        _label(data, choices.get("data")) if data["_target_"].startswith("macml.") else data["_target_"]
    )

    family = family_of(arguments)
    traits = {
        "family": family,
        "model": f"{family}:{_digest(json.dumps(model, default=str).encode())}",
        "optimizer": arguments["optimizer"]["_target_"].rpartition(".")[2],
        "data": f"{data_name}:{_digest(json.dumps(data, default=str).encode())}",
        "batch_size": str(arguments["train"]["batch_size"]),
    }
    return Job(
        entry="train",
        arguments=json.loads(json.dumps(arguments)),  # The same values now as when it is resumed.
        name=f"{model_name} on {data_name}",
        settings=Settings.from_config(arguments),
        traits=traits,
    )


def _keys_of_a_run(folder: Path, imports: list[str]) -> dict[str, Any]:
    """Return the model's keys for training an earlier run further, which hold even if a sweep's winner changes."""
    earlier = stored_job(folder)
    if not (folder / file_names.MODEL).exists():
        raise BadInput(
            f"{folder} has no {file_names.MODEL} to train further. Finish it with: macml-train resume={folder}"
        )
    inherited = own_modules(earlier.arguments) if earlier.kind.from_config else []
    return {"path": str(folder), "imports": list(dict.fromkeys([*inherited, *imports]))}


def family_of(config: dict[str, Any]) -> str:
    """Return a name for the model's code that is the same for all its sizes."""
    model = config["model"]
    if source := user_code.source_file("model._target_", model["_target_"]):
        return f"{model['_target_']}@{_digest(source.read_bytes())}"
    shipped = model["_target_"].startswith("macml.")
    return model["_target_"] + "".join(
        f":{model[k]}" for k in ("name", "cell", "path") if shipped and k in model
    )


def _label(node: dict[str, Any], choice: str | None) -> str:
    """Return the name by which a model or a data source is shown."""
    path = node.get("path") or node.get("root")
    return str(node.get("name") or (Path(path).name if path else choice))


def _digest(content: bytes) -> str:
    """Return a short digest of the content."""
    return hashlib.sha256(content).hexdigest()[:12]


def is_a_sweep(config: DictConfig) -> bool:
    """Return whether a config asks for several trials: by `-m`, by folds, by repeats or by a time limit."""
    data, repeats, hours = (
        OmegaConf.select(config, key) for key in ("data", "sweep.repeats", "sweep.max_hours")
    )
    has_folds = isinstance(data, DictConfig) and bool(swept_folds(data))
    return config.hydra.mode == RunMode.MULTIRUN or has_folds or (repeats or 1) > 1 or hours is not None


def single_run_config(hydra: Hydra, overrides: list[str]) -> DictConfig:
    """Compose the config of one run, from our defaults or from the run that `like=` names. Raises BadInput."""
    like = [item for item in overrides if item.lstrip("+").startswith("like=")]
    others = [item for item in overrides if item not in like]
    if len(like) > 1:
        raise BadInput("like= takes one folder: macml-train like=RUN_DIR [KEY=VALUE ...]")
    if like:
        config = config_like(hydra, existing_path("like", unquoted(like[0].partition("=")[2])), others)
    else:
        config = compose(hydra, "config", tidy(others))
    if is_a_sweep(config):
        how = (
            "like= starts only one run."
            if like
            else "Run it with macml.runner.multirun, or the macml-train command."
        )
        raise BadInput(f"This config is a sweep. {how}")
    tell_of_unused_overrides(config, others, is_sweep=False)
    return config


def claimed_job(hydra: Hydra, config: DictConfig) -> tuple[Job, Path]:
    """Build a config's job, create its run folder with `.hydra/` in it, and return both. Raises BadInput."""
    job = job_from_config(config, config.hydra.runtime.choices)
    folder = Path(config.hydra.run.dir).expanduser().absolute()
    clear_a_failed_start(folder)
    with create_folder(folder, "hydra.run.dir", OF_A_CONFIG_JOB) as place:
        store_job(place, job)
    config.hydra.run.dir = str(folder)
    config.hydra.mode = RunMode.RUN
    config.hydra.job.chdir = False
    context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
    try:
        (folder / file_names.HYDRA).mkdir(0o700)  # The config may hold secrets.
        run_job(lambda _: None, config, "hydra.run.dir", None, context, configure_logging=False)
    except OSError as error:
        remove_unused(folder, file_names.HYDRA, file_names.JOB)
        raise BadInput(
            f"Cannot write to {folder}: {error.strerror}. Make room, or choose another hydra.run.dir."
        ) from None
    return job, folder
