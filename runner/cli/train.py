"""`macml-train`. It wraps Hydra, which alone exits 1 for everything and overwrites `.hydra/` unasked."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
from importlib import metadata
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from macml.runner.cli.composition import compose, open_hydra, tidy
from macml.runner.cli.config_checks import existing_path
from macml.runner.cli.config_job import claim, job_from_config
from macml.runner.errors import BadInput
from macml.runner.job import Job


def main() -> None:
    try:
        status = run(sys.argv[1:])
    except BadInput as error:
        print(error, file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)


def run(argv: list[str]) -> int:
    """Do what the command line says, and return the exit status. Raises BadInput."""
    if "--version" in argv:
        print(f"macml-train {metadata.version('macml-train')}")
        return 0
    parser = get_args_parser()
    parser.prog = "macml-train"
    flags = parser.parse_intermixed_args(argv)
    if any(item.lstrip("+").startswith("resume=") for item in flags.overrides):
        return _resume(flags)

    name, overrides = flags.config_name or "config", tidy(flags.overrides)
    with open_hydra(flags.config_dir, flags.config_path) as hydra:
        config = compose(hydra, name, overrides, RunMode.MULTIRUN if flags.multirun else RunMode.RUN)
        if _show(hydra, name, overrides, flags, parser):
            return 0
        if flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
            from macml.runner.cli import multirun

            return multirun.run(hydra, name, overrides, config)
        job, folder = _prepare(hydra, config)

    from macml.runner.cli import launch

    try:
        return launch.run(job, folder).exit_status
    except BadInput:
        if not (folder / "job.json").exists():
            shutil.rmtree(folder / ".hydra", ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def job_from_overrides(overrides: list[str], config_dir: str | None = None) -> tuple[Job, Path]:
    """Compose and check a config, claim its run folder and write `.hydra/` there. Raises BadInput."""
    with open_hydra(config_dir) as hydra:
        return _prepare(hydra, compose(hydra, "config", tidy(list(overrides))))


def _prepare(hydra: Hydra, config: DictConfig) -> tuple[Job, Path]:
    job = job_from_config(config, config.hydra.runtime.choices)
    folder = Path(config.hydra.run.dir).expanduser().absolute()
    claim(folder)
    config.hydra.run.dir, config.hydra.mode, config.hydra.job.chdir = str(folder), RunMode.RUN, False
    context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
    run_job(lambda _: None, config, "hydra.run.dir", None, context, configure_logging=False)
    return job, folder


def _show(
    hydra: Hydra, name: str, overrides: list[str], flags: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    """Answer a flag that only prints, if there is one."""
    flags.overrides = overrides
    if flags.help:
        # The types are a group only so that the options can extend them.
        listed = hydra.list_all_config_groups
        hydra.list_all_config_groups = lambda parent="": [g for g in listed(parent) if g != "types"]  # type: ignore[method-assign]
        hydra.app_help(name, parser, flags)
    elif flags.hydra_help:
        hydra.hydra_help(name, parser, flags)
    elif flags.cfg:
        hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, name, overrides)
    elif flags.shell_completion:
        hydra.shell_completion(name, overrides)
    else:
        return False
    return True


def _resume(flags: argparse.Namespace) -> int:
    from macml.runner.cli import launch, resume

    chosen = [item for item in flags.overrides if item.lstrip("+").startswith("resume=")]
    if len(chosen) > 1 or flags.multirun or flags.cfg or flags.help or flags.info:
        raise BadInput(
            "resume= takes one run folder and no flags: macml-train resume=RUN_DIR [train.epochs=N]"
        )
    folder = existing_path("resume", chosen[0].partition("=")[2].strip("'\""))
    job = resume.with_overrides(launch.stored_job(folder), [i for i in flags.overrides if i not in chosen])
    return launch.run(job, folder, resume=True).exit_status


if __name__ == "__main__":
    main()
