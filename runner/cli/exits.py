"""How every command ends."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable

from macml.runner.errors import BadInput


def exit_with(command: Callable[[list[str]], int]) -> None:
    # Hydra and MLflow make many objects and little garbage, and each collection would walk them all.
    gc.set_threshold(50_000)
    try:
        status = command(sys.argv[1:])
    except BadInput as error:
        print(error, file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    gc.freeze()
    sys.exit(status)
