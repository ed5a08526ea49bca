"""Follows the files that a script has opened for writing, until they are closed.

No audit event says how the script left a file, and only that tells its writing from another program's.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner.worker.script.files.recorder import Recorder

_MOST_REMEMBERED = 32


class OpenFiles:
    """Logs the end of each change that began with `open` or `os.open`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._not_followed: list[str] = []
        """The paths that were lately opened for writing, and have no file object that we follow."""

    def install(self) -> None:
        """Wrap `open` and `os.close` for the rest of the process."""
        stock = io.open
        is_finalizing = sys.is_finalizing

        def opening(file: Any, *args: Any, **kwargs: Any) -> Any:
            if is_finalizing():
                return stock(file, *args, **kwargs)
            try:
                opened = stock(file, *args, **kwargs)
            except OSError:
                self._end_unless_held(self._recorder.true_path(file))
                raise
            self._follow_if_writable(opened)
            return opened

        # Like the built-in, and unlike a function, a partial does not become a method when a class holds it.
        builtins.open = io.open = functools.update_wrapper(functools.partial(opening), stock)
        vars(io.open)["autograph_info__"] = None
        wrap(os, "close", self._close_descriptor)

    def add(self, path: str | None) -> None:
        """Note a true path that is about to be opened for writing."""
        if path is not None:
            self._not_followed.append(path)
            del self._not_followed[:-_MOST_REMEMBERED]

    def path_of(self, descriptor: int) -> str | None:
        """Return the true path of a descriptor, if the script has opened it for writing."""
        return _find(descriptor, [*self._not_followed, *+self._recorder.held_open])

    def _close_descriptor(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stand in for `os.close`."""
        is_scripts = self._not_followed and args and not self._recorder.paths.is_unobserved
        path = _find(args[0], self._not_followed) if is_scripts else None
        stock(*args, **kwargs)
        self._end_unless_held(path)

    def _end_unless_held(self, path: str | None) -> None:
        """Log the end of an opening that has no file object."""
        if path is not None and self._take(path) and not self._recorder.held_open[path]:
            self._recorder.wrote(path)

    def _take(self, path: str) -> bool:
        """Forget a path that waits to be followed, and return whether it did."""
        with contextlib.suppress(ValueError):
            self._not_followed.remove(path)
            return True
        return False

    def _follow_if_writable(self, opened: Any) -> None:
        """Follow a new file object if it can write to one of the script's files."""
        raw = getattr(getattr(opened, "buffer", opened), "raw", opened)
        if not (isinstance(raw, io.FileIO) and raw.writable()) or self._recorder.paths.is_unobserved:
            return
        if (path := _find(raw.fileno(), self._not_followed)) is not None:
            self._take(path)
            _follow(raw, path, self._recorder)


def _find(descriptor: int, paths: list[str]) -> str | None:
    """Return the latest of the paths that names the same file as the descriptor."""
    try:
        status = os.fstat(descriptor)
    except (OSError, TypeError, OverflowError):
        return None
    for path in paths[::-1]:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.lstat(path)):
                return path
    return None


def _follow(raw: io.FileIO, path: str, recorder: Recorder) -> None:
    """Log how `raw` leaves its file: as it closes, and after each write if it appends."""
    # A file that is never closed is flushed as Python exits, when this module's globals may be gone.
    own = vars(raw)
    stock = io.FileIO
    is_finalizing = sys.is_finalizing

    def write(data: Any) -> int | None:
        if is_finalizing():
            return stock.write(raw, data)
        recorder.will_write(path)
        try:
            return stock.write(raw, data)
        finally:
            recorder.wrote(path)

    def fileno() -> int:
        if own.pop("write", None) and not is_finalizing():  # With the descriptor, anything may write.
            recorder.will_write(path)
        return stock.fileno(raw)

    def close() -> None:
        logged_each_write = own.pop("write", None)
        del own["close"], own["fileno"]
        raw.close()
        recorder.held_open[path] -= 1
        if not (logged_each_write or recorder.held_open[path] or is_finalizing()):
            recorder.wrote(path)

    own.update(close=close, fileno=fileno)
    # Logs are what programs share, often while they hold them open. So each append is recorded.
    if "a" in raw.mode and not recorder.held_open[path]:
        own["write"] = write
        recorder.wrote(path)
    recorder.held_open[path] += 1
