"""Turns the exception that ended a job into an event, and tells the user's errors from ours.

Our patches lie between the user's code and Keras, so our frames appear in their tracebacks too. An error is
ours only if it arose in our own frames, and not because we refused or passed on an argument of theirs. The
user's error is shown without our frames, and ours is shown whole.
"""

from __future__ import annotations

import contextlib
import dis
import errno
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any

import macml.callbacks
import macml.configs
import macml.runner
from macml.callbacks.events import ErrorRaised, Fault, FaultKind
from macml.runner.errors import BadInput
from macml.runner.policy import signatures
from macml.runner.policy.faults import Shows, shown_in
from macml.runner.worker.link import Diverged

_PACKAGES = (macml.runner, macml.callbacks, macml.configs)
OURS = tuple(str(Path(package.__file__ or "").parent) + "/" for package in _PACKAGES)
_OUR_TOOLS = re.compile(
    rf"{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages|importlib|inspect|runpy)|.*/(numpy|pandas|pyarrow)/"
)
_ONLY_LISTENS = re.compile(r"/script/(files/|running/(built_in_names|stored_code))")
_PATCH = re.compile(r"/(remedies|tuning)/(\w+)\.py$|/(bursts)\.py$")
LIBRARIES = (*map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), "<", *OURS)
_FRAME_IN_MESSAGE = re.compile(
    r'^ +File "([^"]*)", line \d+, in .*\n(?: {4,}(?!File ")\S.*\n)?\n?', re.MULTILINE
)
_NAMES_MPS = re.compile(r"\bMPS|Metal|command buffer")
_LONGEST_MESSAGE = 50_000


def describe(error: BaseException, *, importing: bool, model: Any) -> ErrorRaised:
    """Turn the exception that ended a job into an `ErrorRaised` event, which says where it came from and
    whose error it is.
    """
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
    whole = "".join(traceback.format_exception(error))
    ours = our_files(error)
    if importing and not (ours and "tensorflow" in sys.modules):
        return ErrorRaised("import", message, whole)
    shown = _users_traceback(error)
    if is_raised_by_mps(error):
        return ErrorRaised("op", message, shown)
    op_errors = getattr(sys.modules.get("tensorflow.python.framework.errors_impl"), "OpError", MemoryError)
    if isinstance(error, (op_errors, MemoryError)):
        if model is None or "tensorflow" not in sys.modules:
            return ErrorRaised("op", message, shown)
        from macml.callbacks.blame import locate, with_alike

        return ErrorRaised("op", message, shown, located=with_alike(locate(message, model)))
    if ours:
        return ErrorRaised(
            "internal", message, whole, located=Fault(FaultKind.INTERNAL, patch=patch_among(ours))
        )
    return ErrorRaised("python", message, shown)


def is_raised_by_mps(error: BaseException) -> bool:
    """Return whether an error is one that PyTorch's GPU is known to raise for sound code.

    PyTorch has no class for them. Others that name MPS, as for a tensor left on the wrong device, are the user's.
    """
    if not isinstance(error, RuntimeError | TypeError) or "torch" not in sys.modules:
        return False
    message = str(error)[:_LONGEST_MESSAGE]
    return bool(_NAMES_MPS.search(message) and signatures.find(message, among=shown_in(Shows.GPU_ERROR)))


def _users_traceback(error: BaseException) -> str:
    """Format an error's traceback without the frames of our own code."""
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
    last = _FRAME_IN_MESSAGE.sub(lambda frame: "" if frame[1].startswith(LIBRARIES) else frame[0], last)
    return "".join((*frames, last[:_LONGEST_MESSAGE]))


def our_files(error: BaseException) -> list[str]:
    """Return the files of the unbroken run of our frames in which the error arose, innermost first, or [] if
    it is the user's.
    """
    if isinstance(error, (OSError, SyntaxError)) or not isinstance(error, Exception):
        return []
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith(
        ("keras.", "tensorflow.")
    ):
        return []
    # AutoGraph runs a rewritten copy of a function, and keeps the true frames apart.
    if (rewritten := getattr(error, "ag_error_metadata", None)) is not None:
        return _our_leading_files([frame.filename for frame in rewritten.translated_stack])
    steps = []
    step = error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    if not steps or _may_be_theirs(error, steps):
        return []
    return _our_leading_files([step.tb_frame.f_code.co_filename for step in reversed(steps)])


def patch_among(files: list[str]) -> str | None:
    """Return the name of the first remedy or tuning module among these files, such as "remedies.pinning", or None."""
    found = next(filter(None, map(_PATCH.search, files)), None)
    return found and f"{found[1] or 'tuning'}.{found[2] or found[3]}"


def _our_leading_files(files: list[str]) -> list[str]:
    """Return our own files from the start of a list of frames, up to the first that is neither ours nor of a
    library that we use.
    """
    ours = []
    for file in files:
        if file.startswith(OURS):
            ours.append(file)
        elif not _OUR_TOOLS.match(file):
            break
    return ours


def _may_be_theirs(error: BaseException, steps: list[TracebackType]) -> bool:
    """Return whether an error may be the user's even though its last frame is ours, as when they pass a bad argument."""
    last = steps[-1]
    code = last.tb_frame.f_code
    doing = next(
        (one.opname for one in reversed([*dis.get_instructions(code)]) if one.offset <= last.tb_lasti), ""
    )
    if doing == "RAISE_VARARGS":  # On purpose, about an argument that we were given.
        return code.co_filename.startswith(OURS) and isinstance(error, (ValueError, TypeError))
    # Keras cuts its own frames out, so what it raises seems to come from whoever called it.
    is_cut = any(step.tb_frame.f_code.co_name == "error_handler" for step in steps)
    # Nor is it our error if a script gives wrong arguments to what we have wrapped.
    only_listens = bool(_ONLY_LISTENS.search(code.co_filename))
    is_passed_on = doing == "CALL_FUNCTION_EX" and (only_listens or isinstance(error, TypeError))
    return is_passed_on or (is_cut and "CALL" in doing)
