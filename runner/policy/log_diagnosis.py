"""Diagnoses a pasted log, where no worker can be asked what happened.

A known message counts only where the rest of the log allows its cause. An error that ended the program counts for
more than a complaint that it survived, and a log with trouble that we cannot name is unknown, never harmless.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from macml.callbacks.detectors.placement import parse_error
from macml.callbacks.events import Fault
from macml.callbacks.events import FaultKind as Kind
from macml.runner.policy import signatures
from macml.runner.policy.log_context import Context
from macml.runner.policy.pasted_log import explosion, readings, shows_trouble, traceback_of_import

_OF_THE_INSTALL = (Kind.PLUGIN_LOAD, Kind.INSTALL)


@dataclass(frozen=True)
class LogFinding:
    """The fault that a log shows, the message's own advice if it has any, and where in the log it stands."""

    fault: Fault
    context: Context
    advice: str | None = None


def diagnose_log(log: str) -> LogFinding:
    """Diagnose a log by its most telling known message, its loss, or the place where its error arose."""
    texts = readings(log)
    whole = Context(texts[0])
    found = [(match, Context(text, match.place)) for text in texts for match in signatures.find_all(text)]
    found.sort(key=lambda pair: pair[0].row)
    failed_import = traceback_of_import(texts[0])
    for match, context in found:
        was_survived = match.kind in _OF_THE_INSTALL and context.trained_on
        if not (match.is_warning or was_survived):
            return _finding(match, context, failed_import)
    if rise := explosion(log):
        return LogFinding(Fault(Kind.WRONG_RESULT, rise), whole)
    if failed_import:
        last_line = failed_import.strip().rpartition("\n")[2]
        return LogFinding(Fault(Kind.INSTALL, last_line.strip()[:400]), whole)
    if not found or (found[0][0].is_warning and shows_trouble(log)):
        return LogFinding(Fault(Kind.UNKNOWN), whole)
    return _finding(*found[0], failed_import)


def _finding(match: signatures.Match, context: Context, failed_import: str | None) -> LogFinding:
    """Return the fault that a message stands for, which is one of the install if it arose during an import."""
    if failed_import:
        arose_in_import = match.line in failed_import or match.kind is Kind.USER_ERROR
    else:
        arose_in_import = match.kind is Kind.NATIVE_CRASH and context.was_importing
    if arose_in_import and match.kind not in _OF_THE_INSTALL:
        return LogFinding(Fault(Kind.INSTALL, match.line), context, match.advice)
    fault = replace(parse_error(context.log), kind=match.kind, evidence=match.line)
    return LogFinding(fault, context, match.advice)
