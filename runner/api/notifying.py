"""`notify.command`: a shell command that runs once when a run or a sweep has ended.

The command comes only from the present command line or config. It is taken out of the overrides before a job is built,
so no run folder stores it, and one from someone else cannot run anything. Values reach it through the environment.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput

_KEY = "notify.command"
TIME_LIMIT_SECONDS = 30.0
_STDERR = 2


@dataclass(frozen=True)
class Notifier:
    """Runs the user's command, if there is one, when it is called with how a run has ended."""

    command: str | None = None
    is_given: bool = False
    """The command line has set the key, which beats a config file even if it is null."""

    @classmethod
    def take_from(cls, overrides: list[str]) -> tuple[Notifier, list[str]]:
        """Return the notifier that the overrides ask for, and the other overrides. Raises BadInput."""
        notifier = cls()
        others = []
        for item in overrides:
            key, _, value = item.lstrip("+").partition("=")
            if key == _KEY:
                is_quoted = (
                    len(value) > 1
                    and value[0] == value[-1]
                    and value[0] in "'\""
                    and value[0] not in value[1:-1]
                )
                command = value[1:-1] if is_quoted else value
                notifier = cls(None if command in ("", "null") else command, is_given=True)
            elif key.partition(".")[0] == "notify":
                raise BadInput(f"{key} is not a setting. Did you mean {_KEY}?")
            else:
                others.append(item)
        return notifier, others

    def or_that_of(self, config: Any) -> Notifier:
        """Return this notifier if the command line gave one, or else that of a config which was just composed."""
        from omegaconf import OmegaConf

        if self.is_given or "notify" not in config:
            return self
        # Unresolved, since `${MACML_STATUS}` is for the shell.
        node: Any = OmegaConf.to_container(config.notify, resolve=False)
        return Notifier(node.get("command"))

    def __call__(self, status: str, folder: Path) -> None:
        """Run the command within its time limit. If it fails, say so in a line, and raise nothing."""
        if self.command is not None and (problem := self._run(self.command, status, folder)):
            with contextlib.suppress(OSError):
                print(f"{_KEY} {problem}. This does not affect the run's result.", file=sys.stderr)

    def _run(self, command: str, status: str, folder: Path) -> str | None:
        """Run the command, and return what went wrong, if anything."""
        environment = os.environ | {"MACML_STATUS": status, "MACML_FOLDER": str(folder)}
        try:
            # Its output goes to stderr, since a script's stdout is the script's own.
            process = subprocess.Popen(
                command,
                shell=True,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return f"could not be started ({error})"
        try:
            exit_status = process.wait(TIME_LIMIT_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"was stopped, at Ctrl-C or its limit of {TIME_LIMIT_SECONDS:g} s"
        return f"has failed with exit status {exit_status}" if exit_status else None
