"""`macml-run [--out RUN_DIR] [--set KEY=VALUE] script.py [ARGS...]`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from macml.runner.cli.exits import exit_with
from macml.runner.errors import BadInput

_EPILOG = """\
After a fault the script starts again: fit calls that had finished return at once, and the broken one goes on.
Code outside fit runs again. The same command with the same --out continues an interrupted run."""


def main() -> None:
    exit_with(run)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "macml-run",
        description="Run an unchanged Keras script, and keep it going when the GPU fails.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--out", metavar="RUN_DIR", help="the run folder (a new one under outputs/)")
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="device, seed, debug, fallback.*, monitor.*, checkpoint.* or mlflow.*; may be repeated",
    )
    parser.add_argument("command", metavar="script.py [ARGS...]", nargs=argparse.REMAINDER)
    flags = parser.parse_args(argv)
    command = flags.command[flags.command[:1] == ["--"] :]
    if not command:
        parser.error("name the script to run")

    from macml.runner import launch
    from macml.runner.jobs.code_job import code_job, new_folder
    from macml.runner.jobs.config_checks import existing_path
    from macml.runner.jobs.overrides import with_overrides
    from macml.runner.records.run_folder import holds_unfinished

    script = existing_path("The script", command[0])
    if not script.is_file() or script.suffix == ".ipynb":
        raise BadInput(f"{script} is not a Python script. In a notebook, use macml.runner.fit.")
    arguments = {"script": str(script), "as_typed": command[0], "argv": command[1:]}
    name = " ".join([script.name, *command[1:]])
    job = code_job("script", arguments, script.name, script.read_bytes() + name.encode(), flags.set)
    folder = Path(flags.out).expanduser().absolute() if flags.out else new_folder()
    resume = holds_unfinished(folder, job, ("script", "argv"))
    if resume:
        settings = [item for item in flags.set if not item.startswith("seed=")]
        job = with_overrides(replace(launch.stored_job(folder), traits=job.traits), settings)
    return launch.run(job, folder, resume=resume).exit_status
