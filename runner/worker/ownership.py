"""Whether a Python error is the user's or ours."""

from __future__ import annotations

import dis
import re
import sysconfig
from pathlib import Path
from types import TracebackType

import macml.callbacks
import macml.runner

OURS = tuple(str(Path(package.__file__ or "").parent) + "/" for package in (macml.runner, macml.callbacks))
_OUR_TOOLS = re.compile(
    rf"{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages|importlib|inspect|runpy)|.*/(numpy|pandas|pyarrow)/"
)
_PATCH = re.compile(r"/(remedies|tuning)/(\w+)\.py$")


def our_files(error: BaseException) -> list[str]:
    """The unbroken run of our frames in which the error arose, innermost first. Empty if it is the user's."""
    if isinstance(error, (OSError, SyntaxError)) or not isinstance(error, Exception):
        return []
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith(
        ("keras.", "tensorflow.")
    ):
        return []
    # AutoGraph runs a rewritten copy of a function, and keeps the true frames apart.
    if (rewritten := getattr(error, "ag_error_metadata", None)) is not None:
        return _leading([frame.filename for frame in rewritten.translated_stack])
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    if not steps or _may_be_theirs(error, steps):
        return []
    return _leading([step.tb_frame.f_code.co_filename for step in reversed(steps)])


def patch_among(files: list[str]) -> str | None:
    return next((".".join(found.groups()) for found in map(_PATCH.search, files) if found), None)


def _leading(files: list[str]) -> list[str]:
    ours = []
    for file in files:
        if file.startswith(OURS):
            ours.append(file)
        elif not _OUR_TOOLS.match(file):
            break
    return ours


def _may_be_theirs(error: BaseException, steps: list[TracebackType]) -> bool:
    """Though the last frame may be ours."""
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
    is_passed_on = doing == "CALL_FUNCTION_EX" and isinstance(error, TypeError)
    return is_passed_on or (is_cut and "CALL" in doing)
