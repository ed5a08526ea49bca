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
from macml.runner.jobs.config_job import claim, job_from_config
from macml.runner.records.job import Job


def is_a_sweep(config: DictConfig) -> bool:
    data, repeats = (OmegaConf.select(config, key) for key in ("data", "sweep.repeats"))
    has_folds = isinstance(data, DictConfig) and bool(swept_folds(data))
    return config.hydra.mode == RunMode.MULTIRUN or has_folds or (repeats or 1) > 1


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
    claim(folder)
    config.hydra.run.dir, config.hydra.mode, config.hydra.job.chdir = str(folder), RunMode.RUN, False
    context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
    run_job(lambda _: None, config, "hydra.run.dir", None, context, configure_logging=False)
    return job, folder
