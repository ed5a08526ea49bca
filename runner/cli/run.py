"""`macml-run [OPTIONS] (script.py | notebook.ipynb | -m module) [ARGS...]`."""

from __future__ import annotations

import argparse
from pathlib import Path

from macml.runner.cli.exits import add_version_flag, exit_with

_EPILOG = """\
After a fault the script starts again from its first line. Steps that had finished are not computed again, but
the rest of its code runs again. The same command with the same --out continues an interrupted run, and after an
error or an edit it trains again only what the change can affect."""


def main() -> None:
    """Run the `macml-run` command, and exit with its status."""
    exit_with(run)


def run(argv: list[str]) -> int:
    """Start, resume or sweep the script that the command line names, and return the exit status."""
    parser = argparse.ArgumentParser(
        "macml-run",
        description="Run an unchanged Keras script, and keep it going when the GPU fails.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--out", metavar="RUN_DIR", help="the run folder (a new one under macml-runs/)")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="device, seed, train.keep, debug, fallback.*, monitor.*, checkpoint.*, mlflow.* or notify.command, "
        "and for a sweep also sweep.* and Hydra's launcher and sweeper; may be repeated",
    )
    parser.add_argument(
        "--sweep",
        metavar="NAME=VALUES",
        action="append",
        default=[],
        help="run once for each value, as in lr=1e-3,1e-2. NAME is a {NAME} in ARGS, a top-level constant, "
        "one of the script's own options, or else learning_rate, batch_size or epochs; may be repeated",
    )
    parser.add_argument("-m", metavar="MODULE", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument(
        "command", metavar="script.py [ARGS...]", nargs=argparse.REMAINDER, help="a Python file or a notebook"
    )
    add_version_flag(parser)
    flags = parser.parse_args(argv)
    command = (
        [*flags.module, *flags.command] if flags.module else flags.command[flags.command[:1] == ["--"] :]
    )
    if not command:
        parser.error("name the script to run")

    from macml.runner import launch
    from macml.runner.api.notifying import Notifier
    from macml.runner.api.runs import run_and_notify
    from macml.runner.jobs.code_job import job_to_go_on, new_folder, script_job
    from macml.runner.records.run_folder import holds_unfinished

    notifier, flags.set = Notifier.take_from(flags.set)
    folder = Path(flags.out).expanduser().absolute() if flags.out else new_folder()
    if flags.sweep or any(item.lstrip("+").startswith(("sweep.", "hydra")) for item in flags.set):
        from macml.runner.sweep.command import over_a_script

        return over_a_script(command, bool(flags.module), flags.sweep, flags.set, folder, notifier)
    job = script_job(command, flags.set, is_module=bool(flags.module))
    resume = holds_unfinished(folder, job, ("script", "argv"))
    if resume:
        job = job_to_go_on(launch.stored_job(folder), job, flags.set)
    return run_and_notify(job, folder, notifier, resume=resume).exit_status
