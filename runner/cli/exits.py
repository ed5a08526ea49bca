"""How every command ends, and the `--version` flag that they share."""

from __future__ import annotations

import argparse
import gc
import os
import sys
import traceback
from collections.abc import Callable

from macml.runner.errors import BadInput
from macml.runner.policy.faults import HOW_TO_REPORT
from macml.runner.records.secrets import Secrets
from macml.runner.version import __version__


def version_line(command: str) -> str:
    """Return what `--version` prints: the name of the command, and the version of the package."""
    return f"{command} {__version__}"


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    """Give a command's parser the flag `--version`, which prints the version and exits."""
    parser.add_argument("--version", action="version", version=version_line(parser.prog))


def exit_with(command: Callable[[list[str]], int]) -> None:
    """Call `command` with the command line, print any error with its secrets hidden, and exit with the right status."""
    # Hydra and MLflow make many objects and little garbage, and each collection would walk them all.
    gc.set_threshold(50_000)
    status = 1
    try:
        status = command(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would try once more at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BadInput as error:
        print(Secrets({}).hide(str(error)), file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except Exception:
        print(Secrets({}).hide(traceback.format_exc()), end="", file=sys.stderr)
        print(
            f"\nThis is an error in macml-train's own code, and not in yours. {HOW_TO_REPORT}",
            file=sys.stderr,
        )
    gc.freeze()
    sys.exit(status)
