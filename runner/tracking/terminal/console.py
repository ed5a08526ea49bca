"""Prints text as text, and survives a terminal that has gone."""

from __future__ import annotations

import contextlib
import re
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column
from rich.text import Text

from macml.runner.records.secrets import Secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def say(console: Console, text: str, style: str = "", *, prose: bool = False) -> None:
    """Print text as text, with secrets hidden and no markup or escape codes.

    Only `prose` is wrapped, since a path may be pasted.
    """
    if isinstance(console, _Console):
        text = console.secrets.hide(text)
    # A closed pipe or a lost terminal is no reason to end a run.
    with contextlib.suppress(OSError, SystemExit):
        console.print(
            Text(_CONTROL.sub("", text), style=style), soft_wrap=not (prose and console.is_terminal)
        )


class _Console(Console):
    """A Rich console that knows which secrets to hide, and outlives a closed pipe."""

    secrets: Secrets

    def on_broken_pipe(self) -> None:
        """Fall silent when the reader has gone, where Rich would exit."""
        self.quiet = True


def open_console(*, stderr: bool = False, secrets: Secrets | None = None) -> Console:
    """Return a console for stdout or stderr, on which `say` hides these secrets."""
    # A notebook's cell shows colours, but cannot redraw a bar.
    is_live = False if "ipykernel" in sys.modules else None
    console = _Console(stderr=stderr, highlight=False, force_jupyter=False, force_interactive=is_live)
    console.secrets = secrets or Secrets({})
    return console


def progress_bar(console: Console, *, above_prints: bool = False) -> Progress:
    """Return a transient Rich progress bar with a description and a status.

    With `above_prints`, other output scrolls above it.
    """
    return Progress(
        TextColumn("{task.description}", style="bold", markup=False),
        BarColumn(12, style="dim", complete_style="blue", pulse_style="blue"),
        TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=above_prints,
        redirect_stderr=above_prints,
    )
