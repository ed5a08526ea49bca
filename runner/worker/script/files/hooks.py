"""Installs all that tells the recorders of a process what its script reads and writes.

Python's audit events announce most changes. The other modules of this folder cover what they leave out: how a file
was left, native code, databases, shell commands, and questions that open no file.
"""

from __future__ import annotations

import atexit
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.runner.records.undo_log import Stamp, stamp_of
from macml.runner.worker.script.files import databases, native_files, questions
from macml.runner.worker.script.files.input_recorder import InputRecorder
from macml.runner.worker.script.files.open_files import OpenFiles
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.files.shell_commands import ShellCommands
from macml.runner.worker.script.files.watched_paths import WatchedPaths

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_FROM_SCRATCH = os.O_TRUNC | os.O_EXCL


def record_files(paths: WatchedPaths, input_log: Path, *, is_worker: bool) -> Recorder:
    """Record what this process reads and writes from now on. A child of the script is not the worker."""
    recorder = Recorder(paths, InputRecorder(input_log, paths, buffers=is_worker))
    if is_worker:
        recorder.inputs.note_environment()
    open_files = OpenFiles(recorder)
    commands = ShellCommands(recorder)
    _listen_to_audit_events(_audit_handlers(recorder, open_files, commands))
    open_files.install()
    commands.install()
    databases.install(recorder)
    native_files.install(recorder)
    questions.install(recorder.inputs)
    atexit.register(recorder.will_exit)
    return recorder


def _listen_to_audit_events(handlers: dict[str, Callable[..., object]]) -> None:
    """Call each handler with the arguments of its audit event."""
    is_finalizing = sys.is_finalizing

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and not is_finalizing():
            handlers[event](*arguments)

    sys.addaudithook(hook)


def _audit_handlers(
    recorder: Recorder, open_files: OpenFiles, commands: ShellCommands
) -> dict[str, Callable[..., object]]:
    """Return what to do at each audit event that concerns files."""
    inputs = recorder.inputs

    def opening(name: Any, mode: str | None, flags: int) -> None:
        can_read = flags & os.O_RDWR or not flags & _WRITES
        if can_read and not flags & _FROM_SCRATCH:
            inputs.note_read(name)
        if flags & _WRITES and _has_its_folder(name):
            open_files.add(recorder.will_write(name, from_scratch=bool(flags & _FROM_SCRATCH)))

    def removing(name: Any, folder: int | None = None) -> None:
        if folder in (None, -1):  # `rmtree` removes by descriptor, and has named its whole tree before.
            recorder.will_remove(name)

    def making_a_folder(name: Any, *_: Any) -> None:
        if _has_its_folder(name):
            recorder.will_create(name, Stamp("folder"))

    def mapping(descriptor: int, length: int, access: int, offset: int) -> None:
        if access in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE) and (path := open_files.path_of(descriptor)):
            recorder.will_map(path)

    def setting_times(name: Any, times: Any, nanoseconds: Any, *_: Any) -> None:
        is_exact = isinstance(nanoseconds, tuple) and len(nanoseconds) == 2
        recorder.will_set_time(name, nanoseconds[1] if is_exact else None)

    return {
        "open": opening,
        "mmap.__new__": mapping,
        "os.remove": removing,
        "os.rmdir": removing,
        "shutil.rmtree": removing,
        "os.truncate": lambda name, *_: recorder.will_write(name),
        "os.utime": setting_times,
        "os.chmod": lambda name, mode, *_: recorder.will_set_mode(name, mode),
        "os.mkdir": making_a_folder,
        "os.link": lambda source, name, *_: recorder.will_create(name, _stamp_if_any(source)),
        "os.symlink": lambda source, name, *_: recorder.will_create(name),
        "os.rename": lambda old, new, *_: recorder.will_rename(old, new),
        "os.listdir": inputs.note_listing,
        "os.scandir": inputs.note_listing,
        "subprocess.Popen": commands.on_popen,
        "builtins.input/result": lambda text: inputs.note_stdin(text.encode(errors="replace")),
        "tempfile.mkstemp": recorder.paths.note_temporary,
        "tempfile.mkdtemp": recorder.paths.note_temporary,
    }


def _has_its_folder(name: Any) -> bool:
    """Return whether a new file could be made at this path. If not, the user may yet make that folder by hand."""
    return not isinstance(name, int) and os.path.lexists(Path(os.fsdecode(name)).parent)


def _stamp_if_any(path: Any) -> Stamp | None:
    """Return the stamp of a path, or None where the script's own call is about to fail on it."""
    try:
        return stamp_of(path)
    except (OSError, ValueError):
        return None
