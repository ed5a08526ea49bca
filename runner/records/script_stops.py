"""The words with which a script's run stops where going on could give a wrong number or lose much work."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

from macml.runner.policy.pace import duration
from macml.runner.records import file_names

_MOST_NAMED = 3
_START_AFRESH = "To start over, as python would, run your command again with a new --out."


def listed(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def file_not_put_back(names: Sequence[str], folder: Path) -> str:
    """Explain a stop at files that the script reads, and that are not as its run first found them."""
    return (
        f"The script reads {listed(names)}, which changed after the run began and cannot be put back. Continuing "
        "could give a different result than an uninterrupted run.\n"
        f"To continue with the files as they are: {_command_that_goes_on(folder)}\n{_START_AFRESH}"
    )


def progress_at_stake(cause: str, seconds: float, folder: Path, *, can_go_on: bool) -> str:
    """Explain a stop where training again would cost a long unfinished run its progress."""
    lines = [
        f"This run has trained for {duration(seconds)} and is unfinished, but {cause}, so its steps cannot be used.",
        f"To continue as before, undo that change and run: macml-train resume={shlex.quote(str(folder))}",
    ]
    if (folder / file_names.SOURCE).exists():
        lines[-1] += f"\nThe code that it ran is in {folder / file_names.SOURCE}."
    if can_go_on:
        lines.append(f"To continue from its checkpoint despite the change: {_command_that_goes_on(folder)}")
    return "\n".join([*lines, _START_AFRESH])


def cannot_add_epochs(cause: str) -> str:
    """Explain why a script's fit call cannot go on from its checkpoint for more epochs."""
    return (
        f"The fit call cannot go on for more epochs, since {cause}. Start a new run with the larger number."
    )


def _command_that_goes_on(folder: Path) -> str:
    """Return the command that continues the run, with a result that is reported as not verified."""
    return f"macml-train resume={shlex.quote(str(folder))} checkpoint.allow_changed_model=true"
