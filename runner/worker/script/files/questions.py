"""Hears the questions by which a script learns something without opening a file.

"Load it if it exists" and `os.environ.get("RATE")` steer a script as much as its data does, and raise no audit event.
"""

from __future__ import annotations

import genericpath
import linecache
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.script.files.input_recorder import InputRecorder
from macml.runner.worker.script.files.watched_paths import asking_frame, is_users_frame

_DEPTH_OF_THE_CALLER = 2
"""Between a function that stands in for another and its caller lies the wrapper of `patching.wrap`."""
# These differ from one terminal or attempt to the next, so they count only where the user's own code names them.
_OF_THE_SESSION = re.compile(
    r"(TERM|LC_|SSH_|PYTHON|MACML_|MLFLOW_|XDG_|DYLD_|LD_|TF_|CUDA_|JAX_|AGX_|COV).*|.*COLOR.*"
    r"|PATH|PWD|OLDPWD|TMPDIR|LANG|LANGUAGE|DISPLAY|SHELL|COLUMNS|LINES|TURN_OFF_REMAPPER"
)


def install(inputs: InputRecorder) -> None:
    """Log the script's tests for existence, and the environment variables that it reads."""

    def testing(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        # `os.makedirs`, `shutil.copy` and other libraries test too, but do not steer the script by what they find.
        if args and is_users_frame(sys._getframe(_DEPTH_OF_THE_CALLER)):
            inputs.note_existence_test(args[0])
        return stock(*args, **kwargs)

    for name in ("exists", "isfile", "isdir"):
        wrap(genericpath, name, testing)  # Pickle looks for these functions where they are defined.
        shadow(os.path, **{name: getattr(genericpath, name)})
    for name in ("exists", "is_file", "is_dir"):
        wrap(Path, name, testing)
    _EnvironmentReads(inputs).install()


class _EnvironmentReads:
    """Logs the variables that are looked up. Of a copy of them all, only those that the code names count."""

    def __init__(self, inputs: InputRecorder) -> None:
        self._inputs = inputs
        self._copying_at: tuple[int, int] | None = None

    def install(self) -> None:
        """Wrap the class of `os.environ`, through which `os.getenv` and `in` also go."""
        wrap(type(os.environ), "__getitem__", self._look_up)
        wrap(type(os.environ), "__iter__", self._iterate)

    def _iterate(self, stock: Callable[..., Any], environment: Any) -> Any:
        """Note the place in the user's code that goes through all variables."""
        self._copying_at = _place_of(asking_frame())
        return stock(environment)

    def _look_up(self, stock: Callable[..., Any], *args: Any) -> Any:
        """Log one variable, unless it is only being copied, or only describes the terminal."""
        name = args[1]
        frame = asking_frame() if isinstance(name, str) else None
        if frame is not None:
            is_incidental = _place_of(frame) == self._copying_at or _OF_THE_SESSION.fullmatch(name)
            if not is_incidental or _is_named_in(frame, name):
                self._inputs.note_variable(name)
        return stock(*args)


def _place_of(frame: FrameType | None) -> tuple[int, int] | None:
    """Return what tells one running instruction from any other."""
    return None if frame is None else (id(frame.f_code), frame.f_lasti)


def _is_named_in(frame: FrameType, name: str) -> bool:
    """Return whether the frame's source quotes the variable's name, or the prefix that it starts with."""
    prefix, underscore, _ = name.partition("_")
    pattern = f"""["']({re.escape(name)}|{re.escape(prefix + underscore)})["']"""
    return re.search(pattern, "".join(linecache.getlines(frame.f_code.co_filename))) is not None
