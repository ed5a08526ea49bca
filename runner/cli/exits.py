"""How every command ends."""

from __future__ import annotations

import sys
from collections.abc import Callable

from macml.runner.errors import BadInput


def exit_with(command: Callable[[list[str]], int]) -> None:
    try:
        status = command(sys.argv[1:])
    except BadInput as error:
        print(error, file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
