"""`macml list`, `show`, `compare`, `export` and `clean`. Each imports only what it needs, so that a listing is quick."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from macml.runner.cli.exits import add_version_flag, exit_with
from macml.runner.errors import BadInput


def main() -> None:
    """Run `macml` with this process's command line, and exit."""
    exit_with(run)


def run(argv: list[str]) -> int:
    """Carry out the subcommand that the arguments name, and return the exit status."""
    parser = _parser()
    flags = parser.parse_args(argv)
    if flags.command is None:
        parser.print_help()
        return 0
    return flags.action(flags) or 0


def _parser() -> argparse.ArgumentParser:
    """Build the parser of the command line."""
    parser = argparse.ArgumentParser(
        "macml",
        description="Look after the runs and sweeps of macml-train and macml-run.",
        epilog="To continue a run: macml-train resume=RUN [train.epochs=N]. For a new one like it: macml-train like=RUN.",
    )
    add_version_flag(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    listing = commands.add_parser("list", help="the runs and sweeps under a folder")
    listing.add_argument(
        "folder", metavar="DIR", nargs="?", default=".", help="where to look (the present folder)"
    )
    listing.add_argument("--json", action="store_true", help="print a JSON list")
    listing.set_defaults(action=_list)
    showing = commands.add_parser("show", help="what has happened in a run or a sweep, or is happening")
    showing.add_argument("run", metavar="RUN")
    showing.set_defaults(action=_show)
    comparing = commands.add_parser("compare", help="what differs in the settings, source and scores of runs")
    comparing.add_argument(
        "runs", metavar="RUN", nargs="+", help="two or more; a sweep's folder means its winner"
    )
    comparing.set_defaults(action=_compare)
    exporting = commands.add_parser("export", help="write a folder with the model and no data")
    exporting.add_argument("run", metavar="RUN", help="a finished run, or a sweep for its winner")
    exporting.add_argument("destination", metavar="DEST", help="a new folder")
    exporting.set_defaults(action=_export)
    cleaning = commands.add_parser(
        "clean", help="free older checkpoints, and those and the models of losing trials"
    )
    cleaning.add_argument(
        "runs", metavar="RUN", nargs="*", help="runs, sweeps or folders of them (the present folder)"
    )
    cleaning.add_argument("--yes", action="store_true", help="delete, instead of only saying what would go")
    cleaning.set_defaults(action=_clean)
    return parser


def _folder(typed: str) -> Path:
    """Return a folder that the user has named, or raise BadInput."""
    folder = Path(typed).expanduser().absolute()
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. `macml list` shows the runs under the present one.")
    return folder


def _list(flags: argparse.Namespace) -> None:
    """Print the runs and sweeps under a folder, as a table or as JSON."""
    from macml.runner.api.listing import list_runs
    from macml.runner.tracking.terminal.listing import listing_text

    runs = list_runs(flags.folder)
    print(json.dumps(runs) if flags.json else listing_text(runs, Path(flags.folder).expanduser().absolute()))


def _show(flags: argparse.Namespace) -> None:
    """Print the closing lines of a run or the ranking of a sweep, as far as it has come."""
    from macml.runner.cli.showing import show

    show(_folder(flags.run))


def _compare(flags: argparse.Namespace) -> None:
    """Print what differs between runs."""
    from macml.runner.records.trained_run import run_in
    from macml.runner.tracking.terminal.comparison import print_comparison

    if len(flags.runs) < 2:
        raise BadInput("Name at least two runs: macml compare RUN RUN...")
    print_comparison([run_in(_folder(typed)) for typed in flags.runs])


def _export(flags: argparse.Namespace) -> None:
    """Write a run's model to a new folder, and say how to use it."""
    from macml.runner.api.exporting import export_run
    from macml.runner.records.exported_model import read_export
    from macml.runner.tracking.terminal.closing import short_path

    destination = Path(flags.destination).expanduser().absolute()
    export_run(_folder(flags.run), destination)
    shown = short_path(destination)
    if "torch" in read_export(destination).versions:
        print(f"Exported to {shown}. Its README.md says how to load it.")
    else:
        print(f"Exported to {shown}. To use it: macml-predict run={shown} input=PATH output=FILE")


def _clean(flags: argparse.Namespace) -> None:
    """Say what the named runs no longer need, and delete it if asked."""
    from macml.runner.cli.cleaning import clean_and_report
    from macml.runner.records.catalog import find_folders

    folders: list[Path] = []
    for root in [_folder(typed) for typed in flags.runs] or [Path.cwd()]:
        found = sorted(Path(folder) for folder, _ in find_folders(root))
        if not found and flags.runs:
            raise BadInput(f"{root} holds no run or sweep.")
        folders += found
    clean_and_report(list({folder.resolve(): folder for folder in folders}.values()), deletes=flags.yes)
