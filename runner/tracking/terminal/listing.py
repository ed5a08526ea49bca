"""The table that `macml list` prints. It does without Rich, whose import would take longer than the listing."""

from __future__ import annotations

import re
from pathlib import Path

from macml.runner.number_text import format_number
from macml.runner.policy.pace import duration
from macml.runner.records.catalog import ListedRun

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HEADER = ("folder", "status", "started", "took", "size", "score", "")


def listing_text(runs: list[ListedRun], root: Path) -> str:
    """Return one aligned line for each run under `root`, below a header."""
    if not runs:
        return f"There is no run or sweep under {root}."
    here = f"{Path.cwd()}/"
    rows = [_HEADER, *(_cells(run, here) for run in runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(run: ListedRun, here: str) -> tuple[str, ...]:
    """Return the cells of one run's line, with its folder relative to the working directory."""
    score = run["metrics"].get(run["objective"] or "")
    progress = progress_text(run["progress"], run["seconds_left"])
    return (
        _CONTROL.sub("?", run["folder"].removeprefix(here)),
        _CONTROL.sub("?", f"{run['status']}, {progress}" if progress else run["status"]),
        (run["started"] or "")[:16].replace("T", " "),
        "" if run["seconds"] is None else duration(run["seconds"]),
        size_text(run["bytes"]),
        "" if score is None else _CONTROL.sub("?", f"{run['objective']} {format_number(score)}"),
        _CONTROL.sub("?", run["problem"] or run["name"]),
    )


def progress_text(share_done: float | None, seconds_left: float | None) -> str:
    """Say how far a live run has come and how long it will take, as far as that is known."""
    parts = [] if share_done is None else [f"{share_done:.0%} done"]
    parts += [] if seconds_left is None else [f"{duration(seconds_left)} left"]
    return ", ".join(parts)


def size_text(size: float) -> str:
    """Write a number of bytes in the decimal unit that suits it, as Finder does."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
