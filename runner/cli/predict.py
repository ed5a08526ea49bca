"""`macml-predict run=RUN_DIR input=PATH output=FILE`."""

from __future__ import annotations

from pathlib import Path

from macml.configs.spelling import suggestion
from macml.runner.api.prediction import BATCH_SIZE, predict_to_file
from macml.runner.cli.exits import exit_with, version_line
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import unquoted
from macml.runner.records.job import SETTINGS
from macml.runner.records.run_folder import story_of
from macml.runner.tracking.sentences import metrics_line
from macml.runner.tracking.terminal.closing import print_cause, short_path
from macml.runner.tracking.terminal.console import open_console, say

_HELP = f"""\
macml-predict run=RUN_DIR input=PATH output=FILE [KEY=VALUE ...]

  run            the folder of a finished run, of a sweep for its winner, or of an export
  input          a table, an image or a folder of them, a text file, or an .npy or .npz file
  output         a .csv (ids, classes, probabilities or values) or an .npy (the numbers alone)
  batch_size     rows at a time ({BATCH_SIZE})
  hydra.run.dir  where the logs go (under RUN_DIR/predictions/)

A table is read as in training. Where this one differs, set data.delimiter, data.decimal, data.encoding,
data.header_row, data.date_format, data.sheet or data.missing. If it holds the target, the
predictions are scored.
device, fallback.*, monitor.* and checkpoint.* work as in macml-train.
After a kill or Ctrl-C, the same command goes on from where it stopped."""

_REQUIRED = ("run", "input", "output")
_OWN_KEYS = (*_REQUIRED, "batch_size", "hydra.run.dir")


def main() -> None:
    """Run `macml-predict` with this process's command line, and exit."""
    exit_with(run)


def run(argv: list[str]) -> int:
    """Make the prediction that the arguments ask for, print how it ended, and return the exit status."""
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    if "--version" in argv:
        print(version_line("macml-predict"))
        return 0
    own, overrides = _split_arguments(argv)
    size = own.get("batch_size", str(BATCH_SIZE))
    folder = own.get("hydra.run.dir")
    if not size.isdecimal():
        raise BadInput(f"batch_size must be a whole number, not {size}.")
    summary = predict_to_file(
        *(own[key] for key in _REQUIRED),
        batch_size=int(size),
        overrides=overrides,
        folder=Path(folder).expanduser().absolute() if folder else None,
    )
    console = open_console()
    logs = short_path(Path(summary.folder))
    if summary.status == "finished":
        device = summary.attempts[-1]["device"].upper()
        say(
            console,
            f"Wrote {summary.metrics['rows']:,.0f} rows to {own['output']}, on the {device}.",
            "bold green",
        )
        scores = {name: value for name, value in summary.metrics.items() if not name.endswith("rows")}
        if scores:
            say(
                console, f"On the {summary.metrics['scored_rows']:,.0f} with a target: {metrics_line(scores)}"
            )
    else:
        say(
            console,
            f"{summary.status.capitalize()}. Run the same command again to continue. The logs are in {logs}.",
        )
        print_cause(story_of(Path(summary.folder)))
    return summary.exit_status


def _split_arguments(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split the arguments into the command's own keys and the overrides of settings.

    Raise BadInput for a missing or unknown key.
    """
    own = {}
    overrides = []
    for item in argv:
        key, equals, value = item.lstrip("+").partition("=")
        if not equals:
            raise BadInput(f"{item} is not KEY=VALUE.\n\n{_HELP}")
        if key in _OWN_KEYS:
            own[key] = unquoted(value)
        elif key.partition(".")[0] in (*SETTINGS, "data"):
            overrides.append(item)
        else:
            raise BadInput(
                f"{key} is not a setting of macml-predict.{suggestion(key, [*_OWN_KEYS, *SETTINGS])}"
            )
    if missing := [key for key in _REQUIRED if not own.get(key)]:
        raise BadInput(f"macml-predict needs {missing[0]}=...\n\n{_HELP}")
    return own, overrides
