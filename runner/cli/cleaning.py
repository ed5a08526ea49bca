"""The lines that `macml clean` prints."""

from __future__ import annotations

from pathlib import Path

from macml.runner.api.cleaning import Cleanup, clean
from macml.runner.tracking.mlflow.logged_copies import LoggedModels
from macml.runner.tracking.sentences import count
from macml.runner.tracking.terminal.closing import short_path
from macml.runner.tracking.terminal.console import open_console, say
from macml.runner.tracking.terminal.listing import size_text


def clean_and_report(folders: list[Path], *, deletes: bool) -> None:
    """Say what each run or sweep no longer needs, and how much that frees. Delete it only if `deletes` says so."""
    console = open_console()
    models = LoggedModels()
    total = 0
    has_any = False
    for folder in folders:
        for cleanup in clean(folder, models, deletes=deletes):
            total += cleanup.bytes
            has_any |= bool(cleanup.files or cleanup.logged)
            for line in _lines_for(cleanup):
                say(console, line)
    freed = f"{total:,} bytes ({size_text(total)})"
    if not has_any:
        say(console, "There is nothing to delete.")
    elif deletes:
        say(console, f"Freed {freed}.", "bold green")
    else:
        say(console, f"This would free {freed}. Nothing has been deleted: add --yes for that.", "bold")


def _lines_for(cleanup: Cleanup) -> list[str]:
    """Say what goes from one run or trial, what it can then no longer do, and what stays."""
    name = short_path(cleanup.folder)
    lines = []
    if cleanup.files or cleanup.logged:
        parts = [str(path.relative_to(cleanup.folder)) for path in cleanup.files]
        steps = [part for part in parts if "-part-" in part]
        parts = [part for part in parts if part not in steps]
        parts += [f"{count(len(steps), 'file')} of recorded steps"] if steps else []
        parts += [f"{count(len(cleanup.logged), 'logged model')} in MLflow"] if cleanup.logged else []
        lines.append(f"{name}: {', '.join(parts)} ({size_text(cleanup.bytes)})")
    losses = ["be continued"] if cleanup.loses_last_checkpoint else []
    losses += ["predict"] if cleanup.loses_model else []
    if losses:
        lines.append(
            f"  Without these it can no longer {' or '.join(losses)}. Its scores and its report stay."
        )
    if cleanup.kept_because:
        lines.append(
            f"{name}: {'the rest' if lines else 'all'} stays, since {cleanup.kept_because.rstrip('.')}."
        )
    return lines
