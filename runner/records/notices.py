"""`tell`: a sentence for the user, from code that has no supervisor at hand, such as a data source."""

from __future__ import annotations

import logging

from macml.callbacks.events import Notice, Report

# With no handler, as when a source is called outside a run, Python prints it to stderr.
_notices = logging.Logger("macml.notices")


def tell(text: str) -> None:
    """In a run it becomes a `Notice`, and so reaches the terminal, `events.jsonl` and the report."""
    _notices.warning(text)


def send_notices_to(report: Report) -> None:
    _notices.handlers[:] = [_Reporting(report)]


class _Reporting(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report(Notice(record.getMessage()))
