"""The two ways to address the user from code that has no supervisor at hand, such as a data source."""

from __future__ import annotations

import logging

# With no handler, as outside a run, Python prints it to stderr.
NOTICES = logging.Logger("notices")


class BadInput(ValueError):
    """A config, file or argument that cannot be used. The message names the cause and the fix."""


class Ambiguous(BadInput):
    """Cells that can be read in two ways. More rows of the same file might settle it."""


def tell(text: str) -> None:
    """In a run it becomes a `Notice`, and so reaches the terminal, `events.jsonl` and the report."""
    NOTICES.warning(text)
