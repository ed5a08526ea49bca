"""Turns the exception that ended a job into an event, with the user's frames or, if it is ours, with all."""

from __future__ import annotations

import contextlib
import errno
import re
import sys
import sysconfig
import traceback
from dataclasses import replace
from typing import Any

from macml.callbacks.events import ErrorRaised, Fault, FaultKind
from macml.runner.errors import BadInput
from macml.runner.worker.ownership import OURS, our_files, patch_among

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<", *OURS)
_FRAME_IN_MESSAGE = re.compile(
    r'^ +File "([^"]*)", line \d+, in .*\n(?: {4,}(?!File ")\S.*\n)?\n?', re.MULTILINE
)
_LONGEST_MESSAGE = 50_000


class Diverged(Exception):
    """The loss is no longer a number."""


def describe(error: BaseException, *, importing: bool, model: Any) -> ErrorRaised:
    if isinstance(error, BadInput):
        return ErrorRaised("input", str(error))
    if isinstance(error, Diverged):
        return ErrorRaised("nan", str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return ErrorRaised("disk", "the disk is full" if error.errno == errno.ENOSPC else str(error.strerror))
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) and error.code % 256 else 1
        return ErrorRaised(
            "python", f"the job's own code called sys.exit({error.code!r})", exit_status=status % 256
        )
    message = f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    whole, ours = "".join(traceback.format_exception(error)), our_files(error)
    if importing and not (ours and "tensorflow" in sys.modules):
        return ErrorRaised("import", message, whole)
    shown = _users_traceback(error)
    op_errors = getattr(sys.modules.get("tensorflow.python.framework.errors_impl"), "OpError", MemoryError)
    if isinstance(error, (op_errors, MemoryError)):
        if model is None:
            return ErrorRaised("op", message, shown)
        from macml.callbacks.blame import alike, locate

        place = locate(message, model)
        if place.layers:
            # What fails in one layer fails in its like, and finding that out costs an attempt for each.
            place = replace(place, layers=alike(model, place.layers))
        return ErrorRaised("op", message, shown, located=place)
    if ours:
        return ErrorRaised(
            "internal", message, whole, located=Fault(FaultKind.INTERNAL, patch=patch_among(ours))
        )
    return ErrorRaised("python", message, shown)


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [
            frame
            for frame in link.stack
            if not frame.filename.startswith((*OURS, "<frozen", "<string", contextlib.__file__))
        ]
        link = link.__cause__ or link.__context__
    # A graph error quotes every frame that built the node. The user's are the ones worth reading.
    *frames, last = report.format()
    last = _FRAME_IN_MESSAGE.sub(lambda frame: "" if frame[1].startswith(_LIBRARIES) else frame[0], last)
    return "".join((*frames, last[:_LONGEST_MESSAGE]))
