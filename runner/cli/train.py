"""`macml-train`. It wraps Hydra, which alone exits 1 for everything and overwrites `.hydra/` unasked."""

from __future__ import annotations

import argparse

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from macml.runner.api.notifying import Notifier
from macml.runner.cli.exits import exit_with, version_line
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import compose, open_hydra, tidy
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.config_job import claimed_job, is_a_sweep
from macml.runner.jobs.unused_overrides import check_own_config_files, tell_of_unused_overrides

_ON_A_FOLDER = ("resume=", "log=")


def main() -> None:
    """Run `macml-train` with this process's command line, and exit."""
    exit_with(run)


def run(argv: list[str]) -> int:
    """Train, sweep, resume or print, as the arguments of `macml-train` say, and return the exit status."""
    if "--version" in argv:
        print(version_line("macml-train"))
        return 0
    parser = get_args_parser()
    parser.prog = "macml-train"
    flags = parser.parse_intermixed_args(argv)
    notifier, flags.overrides = Notifier.take_from(flags.overrides)
    if any(item.lstrip("+").startswith(_ON_A_FOLDER) for item in flags.overrides):
        return _resume_or_log(flags, notifier)
    if any(item.lstrip("+").startswith("like=") for item in flags.overrides):
        return _start_like(flags, notifier)

    name = flags.config_name or "config"
    overrides = tidy(flags.overrides)
    with open_hydra(flags.config_dir, flags.config_path) as hydra:
        if flags.help and len(argv) == 1:  # Nothing to check, and Hydra composes the config itself.
            _print_if_asked(hydra, name, overrides, flags, parser)
            return 0
        config = _compose_for_its_mode(hydra, name, overrides, flags.multirun)
        if _print_if_asked(hydra, name, overrides, flags, parser):
            return 0
        is_sweep = flags.multirun or is_a_sweep(config)
        folders = [folder for folder in (flags.config_path, flags.config_dir) if folder]
        check_own_config_files(config, flags.config_name, folders, is_primary=bool(flags.config_path))
        tell_of_unused_overrides(config, overrides, is_sweep=is_sweep)
        notifier = notifier.or_that_of(config)
        if is_sweep:
            from macml.runner.sweep import command

            chosen = {key: getattr(flags, key) for key in ("config_name", "config_dir", "config_path")}
            return command.start(hydra, chosen, overrides, config, on_end=notifier)
        job, folder = claimed_job(hydra, config)

    from macml.runner.api.runs import run_and_notify

    return run_and_notify(job, folder, notifier).exit_status


def _start_like(flags: argparse.Namespace, notifier: Notifier) -> int:
    """Carry out `like=FOLDER`, and return the exit status."""
    from macml.runner.api import runs

    if flags.multirun or flags.cfg or flags.help or flags.info or flags.config_name or flags.config_path:
        raise BadInput(
            "like= starts one run, and takes no flag but --config-dir: macml-train like=RUN_DIR [KEY=VALUE ...]"
        )
    return runs.start(flags.overrides, notifier, flags.config_dir).exit_status


def _compose_for_its_mode(hydra: Hydra, name: str, overrides: list[str], multirun: bool) -> DictConfig:
    """Compose the config for one run or for a sweep.

    An experiment that declares a sweep takes lists of values without `-m`.
    """
    try:
        return compose(hydra, name, overrides, RunMode.MULTIRUN if multirun else RunMode.RUN)
    except BadInput:
        if not multirun:
            config = compose(hydra, name, overrides, RunMode.MULTIRUN)
            if is_a_sweep(config):
                return config
        raise


def _print_if_asked(
    hydra: Hydra, name: str, overrides: list[str], flags: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    """Answer a flag that only prints, such as `--help` or `--cfg`, and return whether there was one."""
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


def _resume_or_log(flags: argparse.Namespace, notifier: Notifier) -> int:
    """Carry out `resume=FOLDER` or `log=FOLDER`, and return the exit status."""
    from macml.runner.cli import stored

    chosen = [item for item in flags.overrides if item.lstrip("+").startswith(_ON_A_FOLDER)]
    key, _, path = chosen[0].lstrip("+").partition("=")
    names_a_config = flags.config_name or flags.config_dir or flags.config_path
    if len(chosen) > 1 or flags.cfg or flags.help or flags.info or names_a_config:
        raise BadInput(f"{key}= takes one folder and no flags: macml-train {key}=RUN_DIR [KEY=VALUE ...]")
    folder = existing_path(key, path.strip("'\""))
    rest = [i for i in flags.overrides if i not in chosen]
    return stored.resume(folder, rest, notifier) if key == "resume" else stored.log_again(folder, rest)


if __name__ == "__main__":
    main()
