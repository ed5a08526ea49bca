"""`like=RUN_DIR`: the config of a stored run, with overrides, for a new run."""

from __future__ import annotations

import copy
import shlex
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import GROUPS, compose, dotted_keys, tidy, wrong_type
from macml.runner.records.job import Job
from macml.runner.records.run_folder import stored_job
from macml.runner.records.secrets import Secrets
from macml.runner.records.trained_run import run_in

# These belong to the earlier command, to its sweep or to its machine. The notifier is never read from a stored run.
_NOT_INHERITED = ("debug", "sweep", "notify")
_KEYS_NOT_INHERITED = {"mlflow": ("run_name", "tracking_uri"), "checkpoint": ("allow_changed_model",)}


def config_like(hydra: Hydra, folder: Path, overrides: list[str]) -> DictConfig:
    """Return the config of a run, or of a sweep's winner, with these overrides. Raises BadInput."""
    job = stored_job(run_in(folder))
    _check_has_a_config(job, folder)
    items = tidy(overrides)
    for_hydra = [item for item in items if _key(item) in GROUPS or _key(item).startswith("hydra")]
    if any(_key(item) == "experiment" for item in items):
        raise BadInput(
            "An experiment would replace most of the config, so it does not go with like=. Use one of the two."
        )
    config = compose(hydra, "config", for_hydra)
    chosen = {_key(item) for item in for_hydra}
    model_name, _, data_name = job.name.partition(" on ")
    with open_dict(config):
        for name, value in _inherited(job).items():
            if name in chosen or name not in config:
                continue
            # The node of a group has the keys of its own option, and the others have the schema's types.
            config[name] = (
                value
                if name in GROUPS or not isinstance(value, dict)
                else OmegaConf.merge(config[name], value)
            )
        for group, label in (("model", model_name), ("data", data_name)):
            if group not in chosen:
                config.hydra.runtime.choices[group] = label
    for item in items:
        if item not in for_hydra:
            _apply(config, item)
    return config


def _check_has_a_config(job: Job, folder: Path) -> None:
    """Raise BadInput unless the job was trained from a config."""
    if job.kind.from_config:
        return
    advice = ""
    if "as_typed" in job.arguments:
        words = ["macml-run", *(["-m"] if job.arguments.get("module") else []), job.arguments["as_typed"]]
        advice = (
            f" Start it again with: {shlex.join(Secrets.of_job(job).hide([*words, *job.arguments['argv']]))}"
        )
    raise BadInput(f"{folder} was not trained from a config, so like= has none to copy.{advice}")


def _key(override: str) -> str:
    """Return an override's key."""
    return override.partition("=")[0].lstrip("+~")


def _inherited(job: Job) -> dict[str, Any]:
    """Return the part of a stored config that a new run takes over."""
    stored = {
        name: value for name, value in copy.deepcopy(job.arguments).items() if name not in _NOT_INHERITED
    }
    for group, keys in _KEYS_NOT_INHERITED.items():
        for key in keys:
            stored.get(group, {}).pop(key, None)
    return _as_plain_text(stored)


def _as_plain_text(value: Any) -> Any:
    """Escape each `${`, since the values were resolved once, and a stored run must not read this machine's variables."""
    if isinstance(value, dict):
        return {key: _as_plain_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_plain_text(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _apply(config: DictConfig, item: str) -> None:
    """Set, add or delete one key as Hydra would. Raises BadInput."""
    try:
        override = OverridesParser.create().parse_override(item)
    except HydraException:
        raise BadInput(f"{item} cannot be read. Write key=value.") from None
    key = override.key_or_group
    if override.is_sweep_override():
        raise BadInput(f"like= starts one run, so {key} takes one value.")
    known = [name for name in dotted_keys(OmegaConf.to_container(config)) if not name.startswith("hydra")]
    is_added = override.is_add() or override.is_force_add()
    if key not in known and not is_added:
        raise BadInput(f"{key} is not a setting of that run.{suggestion(key, known, 0)}")
    try:
        if override.is_delete():
            parent, _, leaf = key.rpartition(".")
            with open_dict(node := OmegaConf.select(config, parent) if parent else config):
                del node[leaf]
        else:
            OmegaConf.update(config, key, override.value(), merge=True, force_add=is_added)
    except OmegaConfBaseException as error:
        raise BadInput(wrong_type(key, error)) from None
