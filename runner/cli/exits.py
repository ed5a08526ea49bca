"""How every command ends."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable

from macml.runner.errors import BadInput
from macml.runner.policy.faults import HOW_TO_REPORT
from macml.runner.records.secrets import Secrets


def exit_with(command: Callable[[list[str]], int]) -> None:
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
