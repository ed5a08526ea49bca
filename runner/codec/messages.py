"""The two ways to address the user from code that has no supervisor at hand, such as a data source."""

from __future__ import annotations

import logging

# With no handler, as outside a run, Python prints it to stderr.
NOTICES = logging.Logger("notices")


class BadInput(ValueError):
    """Raised where a command would exit with status 2: a config, a file or an argument cannot be used.

    Args:
        *args: The message, which names the cause and the fix.

    Example:

    ```python
    import macml.runner

    try:
        macml.runner.train(["train.epoch=3"])
    except macml.runner.BadInput as error:
        message = str(error)
    assert "Did you mean train.epochs?" in message
    ```
    """


class Ambiguous(BadInput):
    """Raised for cells that can be read in two ways. More rows of the same file might settle it."""


def tell(text: str) -> None:
    """Show the user a line of information.

    In a run it becomes a `Notice`, and so reaches the terminal, `events.jsonl` and the report.
    """
    NOTICES.warning(text)
