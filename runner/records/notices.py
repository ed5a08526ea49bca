"""`tell`: a sentence for the user, from code that has no supervisor at hand, such as a data source."""

from __future__ import annotations

import logging

from macml.callbacks.events import Notice, Report
from macml.runner.codec.messages import NOTICES, tell

__all__ = ["send_notices_to", "tell"]


def send_notices_to(report: Report) -> None:
    """From now on, pass each line that `tell` is given to `report`, as a `Notice`."""
    NOTICES.handlers[:] = [_Reporting(report)]


class _Reporting(logging.Handler):
    """A logging handler that reports each message as a `Notice`."""

    def __init__(self, report: Report) -> None:
        """Keep the function to which notices are reported."""
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        """Report the log record's message as a `Notice`."""
        self._report(Notice(record.getMessage()))
