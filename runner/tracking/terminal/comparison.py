"""What `macml compare` prints: the settings, the source and the scores in which runs differ."""

from __future__ import annotations

import dataclasses
import difflib
import json
from pathlib import Path
from typing import Any

from rich.console import Console

from macml.runner.number_text import format_number
from macml.runner.records import standing
from macml.runner.records.catalog import is_live
from macml.runner.records.job import Job
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.run_folder import stored_job, story_of
from macml.runner.records.secrets import Secrets, flatten
from macml.runner.records.stored_source import StoredSource, is_notebook
from macml.runner.tracking.parameters import parameters
from macml.runner.tracking.terminal.closing import short_path
from macml.runner.tracking.terminal.console import open_console, say

_ABSENT = "-"
# A trial's values are shown once, under `swept`, and each trial has a name of its own.
_NOT_COMPARED = ("constants.", "built_in.", "mlflow.run_name")
_MOST_DIFF_LINES = 200


@dataclasses.dataclass(frozen=True)
class _ComparedRun:
    """What is compared of one run."""

    name: str
    settings: dict[str, str]
    scores: dict[str, str]
    source: dict[str, list[str]] | None
    """The lines of each stored file, without secrets. None where the run has stored no source."""


def print_comparison(folders: list[Path]) -> None:
    """Print what differs between the runs in these folders. Raises BadInput if one holds no run."""
    runs = [_read(folder) for folder in folders]
    console = open_console()
    names = [run.name for run in runs]
    _print_table(console, "Settings", names, [run.settings for run in runs])
    _print_table(console, "Scores", names, [run.scores for run in runs])
    _print_source(console, runs)


def _read(folder: Path) -> _ComparedRun:
    """Gather a run's settings, scores and source."""
    job = stored_job(folder)
    story = story_of(folder)
    secrets = Secrets.of_job(job)
    settings = flatten(secrets.hide(dataclasses.asdict(job.settings))) | parameters(job, story)
    settings |= {"seed": job.arguments.get("seed")}
    if job.kind.from_config:
        settings["model's code"] = job.traits.get("family", "").partition("@")[2] or None
    scores: dict[str, Any] = {name: format_number(value, digits=6) for name, value in story.metrics.items()}
    scores |= {"status": standing.status_of_run(story, is_live=is_live(folder)), "epochs": story.epochs}
    return _ComparedRun(
        short_path(folder),
        {key: str(value) for key, value in settings.items() if not key.startswith(_NOT_COMPARED)},
        {key: str(value) for key, value in scores.items()},
        _source_of(folder, job, secrets),
    )


def _source_of(folder: Path, job: Job, secrets: Secrets) -> dict[str, list[str]] | None:
    """Return the lines of each file in a run's `source/`. Of a notebook only the code counts."""
    project = ProjectPaths(job.directory)
    stored = StoredSource(folder, project)
    if not stored.exists:
        return None
    source = {}
    for path, content in stored.contents().items():
        text = content.decode(errors="replace")
        if is_notebook(path):
            cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
            text = "\n\n".join("".join(cell["source"]) for cell in cells)
        source[project.name_of(path)] = secrets.hide(text).splitlines()
    return source


def _print_table(console: Console, title: str, names: list[str], columns: list[dict[str, str]]) -> None:
    """Print the keys whose values differ, with one column for each run."""
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[f"  {key}", *(column.get(key, _ABSENT) for column in columns)] for key in keys]
    rows = [[title, *names], *(row for row in rows if len(set(row[1:])) > 1)]
    if len(rows) == 1:
        say(console, f"{title}: the same.\n", "bold")
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        say(console, "  ".join(map(str.ljust, row, widths)).rstrip(), "" if number else "bold")
    say(console, "")


def _print_source(console: Console, runs: list[_ComparedRun]) -> None:
    """Print how each run's source differs from the first one's, as unified diffs."""
    if without := [run.name for run in runs if run.source is None]:
        say(console, f"Source: none is stored in {', '.join(without)}.", "bold")
    stored = [(run.name, run.source) for run in runs if run.source is not None]
    lines: list[str] = []
    for name, source in stored[1:]:
        first_name, first = stored[0]
        for file in sorted(first.keys() | source.keys()):
            labels = f"{first_name}: {file}", f"{name}: {file}"
            lines += difflib.unified_diff(
                first.get(file, []), source.get(file, []), *labels, n=1, lineterm=""
            )
    if len(stored) > 1:
        say(console, "Source" if lines else "Source: the same.", "bold")
    for line in lines[:_MOST_DIFF_LINES]:
        say(console, line, {"+": "green", "-": "red"}.get(line[:1], ""))
    if len(lines) > _MOST_DIFF_LINES:
        say(
            console,
            f"and {len(lines) - _MOST_DIFF_LINES:,} more lines. Each run's code is in its source/.",
            "dim",
        )
