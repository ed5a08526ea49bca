"""Finds what a command line asks of Hydra and will not get, so that it is refused or a line says so."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from omegaconf import DictConfig

from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

_FOR_SWEEPS = (
    "sweep.",
    "hydra.sweep.",
    "hydra/launcher",
    "hydra.launcher.",
    "hydra/sweeper",
    "hydra.sweeper.",
)
_NOT_HONOURED = {
    "hydra.job.chdir": "a job runs in your working directory, where its relative paths lead",
    "hydra.job.env_": "the job runs in a process of its own. Set the variables in your shell",
    "hydra.job.config.": "the job runs in a process of its own",
    "hydra/job_logging": "the job's output goes to the run folder's logs",
    "hydra.job_logging.": "the job's output goes to the run folder's logs",
    "hydra.verbose": "the job's output goes to the run folder's logs",
}


def tell_of_unused_overrides(config: DictConfig, overrides: list[str], *, is_sweep: bool) -> None:
    """Say which of the typed overrides have no effect on this command."""
    for item in overrides:
        key, _, value = item.lstrip("+~").partition("=")
        reason = next((why for start, why in _NOT_HONOURED.items() if key.startswith(start)), None)
        if not is_sweep and key.startswith(_FOR_SWEEPS):
            reason = "this is a single run. Add -m and several values to make it a sweep"
        if key == "train.linear_start" and not str(config.model.get("_target_")).startswith("macml."):
            reason = "only a built-in model can learn on top of the linear baseline"
        if reason and value.lower() != "false":
            tell(f"{key} is not used, since {reason}.")


def check_own_config_files(
    config: DictConfig, name: str | None, folders: list[str], *, is_primary: bool
) -> None:
    """Refuse or tell of a file in the user's config folders that a shipped one of the same name hides.

    `name` is the value of `--config-name`, and `is_primary` says whether `--config-path` was given.
    """
    chosen = [f"{group}/{option}" for group, option in config.hydra.runtime.choices.items() if option]
    primary = (name or "config").removesuffix(".yaml")
    for folder in folders:
        for stem in [primary, *chosen] if name or is_primary else chosen:
            file = Path(folder, f"{stem}.yaml").expanduser()
            if not (file.is_file() and resources.files("macml.configs").joinpath(f"{stem}.yaml").is_file()):
                continue
            problem = f"{file} is not used, since macml-train has a config of that name itself."
            if stem == primary and file.parent.name == ".hydra":
                raise BadInput(f"{problem} To continue that run: macml-train resume={file.parent.parent}")
            if stem == primary:
                raise BadInput(f"{problem} Give the file another name, and pass that as --config-name.")
            tell(f"{problem} Give the file another name.")
