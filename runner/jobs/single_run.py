"""A config that is no sweep, as a job with a run folder of its own."""

from __future__ import annotations

from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from macml.runner.errors import BadInput
from macml.runner.jobs.composition import compose, open_hydra, tidy
from macml.runner.jobs.config_checks import swept_folds
from macml.runner.jobs.config_job import job_from_config
from macml.runner.records import file_names
from macml.runner.records.job import Job
from macml.runner.records.new_folders import founding, take_back
from macml.runner.records.run_folder import store_job


def is_a_sweep(config: DictConfig) -> bool:
    data, repeats, hours = (
        OmegaConf.select(config, key) for key in ("data", "sweep.repeats", "sweep.max_hours")
    )
    has_folds = isinstance(data, DictConfig) and bool(swept_folds(data))
    return config.hydra.mode == RunMode.MULTIRUN or has_folds or (repeats or 1) > 1 or hours is not None


def job_from_overrides(overrides: list[str], config_dir: str | None = None) -> tuple[Job, Path]:
    """Compose and check a config, claim its run folder and write `.hydra/` there. Raises BadInput."""
    with open_hydra(config_dir) as hydra:
        config = compose(hydra, "config", tidy(list(overrides)))
        if is_a_sweep(config):
            raise BadInput("This config is a sweep. Run it with the macml-train command.")
        return claimed_job(hydra, config)


def claimed_job(hydra: Hydra, config: DictConfig) -> tuple[Job, Path]:
    job = job_from_config(config, config.hydra.runtime.choices)
    folder = Path(config.hydra.run.dir).expanduser().absolute()
    with founding(folder, "hydra.run.dir") as place:
        store_job(place, job)
    config.hydra.run.dir, config.hydra.mode, config.hydra.job.chdir = str(folder), RunMode.RUN, False
    context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
    try:
        (folder / file_names.HYDRA).mkdir(0o700)  # The config may hold secrets.
        run_job(lambda _: None, config, "hydra.run.dir", None, context, configure_logging=False)
    except OSError as error:
        take_back(folder, file_names.HYDRA, file_names.JOB)
        raise BadInput(
            f"Cannot write to {folder}: {error.strerror}. Make room, or choose another hydra.run.dir."
        ) from None
    return job, folder
