"""`-m`: Hydra's sweeper chooses the trials, and each one is a supervised run."""

from __future__ import annotations

import sys
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from macml.runner.cli.composition import compose
from macml.runner.cli.config_job import check_unused, job_from_config
from macml.runner.errors import BadInput


def run(hydra: Hydra, name: str, overrides: list[str], config: DictConfig) -> int:
    """Run the trials one after another, and return the exit status."""
    from macml.runner.cli import launch

    folder = Path(config.hydra.sweep.dir).expanduser().absolute()
    check_unused(folder, "hydra.sweep.dir")
    declared = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides([*declared, *overrides])
    for trial in BasicSweeper.split_arguments(parsed, None)[0]:
        composed = compose(hydra, name, [item for item in trial if not item.startswith("hydra.")])
        job_from_config(composed, composed.hydra.runtime.choices)

    statuses: list[int] = []

    def run_trial(trial: DictConfig) -> None:
        runtime = HydraConfig.get().runtime
        try:
            status = launch.run(job_from_config(trial, runtime.choices), Path(runtime.output_dir)).exit_status
        except BadInput as error:
            print(error, file=sys.stderr)
            status = 2
        if status > 128:
            raise SystemExit(status)  # An interruption ends the whole sweep.
        statuses.append(status)

    hydra.multirun(name, run_trial, [*overrides, f"hydra.sweep.dir='{folder}'"])
    return 1 if any(statuses) else 0
