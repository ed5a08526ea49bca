"""Writes one process's part of the input log (`records/input_log.py`)."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from macml.runner.records import input_log, json_lines
from macml.runner.records.input_log import Signature
from macml.runner.worker.script.files.watched_paths import WatchedPaths, asking_frame, calling_frames

# The first files that a script reads are known by their content, so saving one again costs no training. The rest
# are known by size and time, since 100,000 images must cost no more than seconds.
_MOST_DIGESTS = 1000
_MOST_DIGESTED_BYTES = 128 << 20
_MOST_WAITING_LINES = 1000
# It reads its own log only to see whether that has a header.
_READS_NO_INPUT = "CSVLogger.on_train_begin"
_FRAMES_TO_SEARCH = 5


class InputRecorder:
    """Logs each input as this process first meets it. No method raises, except by way of a listener."""

    def __init__(self, log: Path, paths: WatchedPaths, *, buffers: bool) -> None:
        """`buffers` is for the process that writes the checkpoints, and so knows when the log must be whole."""
        self.log = log
        self._paths = paths
        self._buffering_process = os.getpid() if buffers else None
        self._waiting: list[list[Any]] = []
        self._logged: set[tuple[str, str]] = set()
        self._digests = _DigestBudget()
        self._written: set[str] = set()
        """The paths that have been written since the last fit call began."""
        self._stdin = hashlib.sha256()
        self.read_listeners: list[Callable[[str, Signature], None]] = []
        """Each is called before the first read of a file that this process has not written from scratch."""
        self.existence_listeners: list[Callable[[str], None]] = []
        """Each is called before the user's own code first tests for a path that this process has not made."""
        os.register_at_fork(after_in_child=self._waiting.clear)

    def note_read(self, name: Any) -> None:
        """Log a file that is about to be read."""
        path = self._paths.absolute(name)
        if path is None or ("read", path) in self._logged:
            return
        if self._paths.is_in_a_cache(path) and asking_frame(directly=True) is None:
            return
        callers = itertools.islice(calling_frames(), _FRAMES_TO_SEARCH)
        if not any(frame.f_code.co_qualname == _READS_NO_INPUT for frame in callers):
            self.note_data_file(path)

    def note_data_file(self, path: str) -> None:
        """Log the file at an absolute path as read, whoever reads it."""
        if ("read", path) in self._logged:
            return
        signature = self._signature(path)
        self._add("read", path, signature)
        if ("made", path) not in self._logged:
            for listener in self.read_listeners:
                listener(path, signature)

    def note_source(self, filename: str, source: bytes) -> None:
        """Log a module as read. That covers those which only a child process runs."""
        digest = hashlib.sha256(source).hexdigest()[:16]
        self._add("read", os.path.realpath(filename), [len(source), 0, digest])

    def note_existence_test(self, name: Any) -> None:
        """Log what the user's own code finds as it tests whether a path exists."""
        path = self._paths.absolute(name)
        if path is None or self._paths.is_in_a_cache(path) or ("made", path) in self._logged:
            return
        kind = input_log.kind_of(path)
        if ("exists", path) not in self._logged:
            self._add("exists", path, kind)
            for listener in self.existence_listeners:
                listener(path)
        elif kind != input_log.MISSING:
            self._add("appeared", path, None)

    def note_listing(self, name: Any) -> None:
        """Log the names in a folder that the script lists."""
        path = self._paths.absolute("." if name is None else name)
        if path is None or self._paths.is_in_a_cache(path) or ("listing", path) in self._logged:
            return
        # The project's own folder gains a file with every run. A new file there counts once it is read.
        if path != self._paths.project.directory and asking_frame() is not None:
            with self._paths.unobserved():
                self._add("listing", path, input_log.listing_of(path))

    def note_write(self, name: Any, *, from_scratch: bool) -> None:
        """Log a path that is about to change. `from_scratch` says that nothing of its old content will remain."""
        path = self._paths.absolute(name)
        if path is None:
            return
        self._written.add(path)
        if from_scratch:
            self._add("made", path, None)
        elif ("before", path) not in self._logged:
            self._add("before", path, self._signature(path))

    def note_rename(self, source: str, target: str) -> None:
        """Log that the content at one absolute path is about to move to another."""
        if ("made", source) not in self._logged and self._paths.absolute(source) is not None:
            self._add("before", target, self._signature(source))
        self.note_write(target, from_scratch=True)
        self.note_write(source, from_scratch=True)

    def note_environment(self) -> None:
        """Log a digest of each environment variable, before the script can change any."""
        digests = {name: input_log.text_digest(value) for name, value in os.environ.items()}
        self._add("environment", "", digests)

    def note_variable(self, name: str) -> None:
        """Log that the script reads an environment variable."""
        if not self._paths.is_unobserved:
            self._add("variable", name, None)

    def note_stdin(self, data: bytes) -> None:
        """Log more of what the script has read from its standard input."""
        self._stdin.update(data)
        self._waiting.append(["stdin", "", self._stdin.hexdigest()[:16]])
        self.flush()

    def note_call_start(self) -> int:
        """Log what the script has written so far, as a fit call or a loop begins. Returns the log's length."""
        for path in list(self._written):
            self._written.discard(path)
            self._waiting.append(["left", self._paths.project.name_of(path), self._signature(path)])
        return self.flush()

    def carry_over(self, lines: list[list[Any]]) -> None:
        """Log what an earlier attempt met during the steps that this one skips."""
        self._waiting += [line for line in lines if line[0] not in ("stdin", "left")]

    def flush(self) -> int:
        """Write the lines that are waiting, and return the log's length."""
        lines = []
        with self._paths.unobserved(), contextlib.suppress(OSError, IndexError):
            for _ in range(len(self._waiting)):  # Other threads may add and take lines meanwhile.
                lines.append(self._waiting.pop())
        with self._paths.unobserved(), contextlib.suppress(OSError):
            json_lines.append_lines(self.log, reversed(lines))
        return json_lines.size_of(self.log)

    def _add(self, kind: str, key: str, value: Any) -> None:
        """Log one fact, unless this process has logged that kind of fact about the path or variable."""
        if (kind, key) in self._logged:
            return
        self._logged.add((kind, key))
        self._waiting.append([kind, self._paths.project.name_of(key), value])
        # A crash loses the lines that wait. No checkpoint refers to those, so only a flood of reads may.
        may_wait = kind in ("read", "exists") and len(self._logged) > _MOST_WAITING_LINES
        if not may_wait or os.getpid() != self._buffering_process or len(self._waiting) > _MOST_WAITING_LINES:
            self.flush()

    def _signature(self, path: str) -> Signature:
        """Return the file's signature, with a digest while the budget lasts."""
        with self._paths.unobserved():
            return input_log.signature_of(path, self._digests.take)


class _DigestBudget:
    """Limits how much a process reads only to know a file by its content."""

    def __init__(self) -> None:
        self._files = _MOST_DIGESTS
        self._bytes = _MOST_DIGESTED_BYTES

    def take(self, size: int) -> bool:
        """Return whether a file of this size may be read, and count it if so."""
        if not self._files or size > self._bytes // 4:
            return False
        self._files -= 1
        self._bytes -= size
        return True
