"""An attempt's log: repeats folded, size bounded, and each new line checked for a fault."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from pathlib import Path

from macml.callbacks.events import Fault, FaultKind
from macml.runner.policy import signatures
from macml.runner.policy.faults import Shows, shown_in
from macml.runner.records.secrets import Secrets

MOST_BYTES = 10 << 20
_LONGEST_LINE = 16 << 10
_MOST_REPEATS = 200
_MOST_PATTERNS = 5000
_DIGITS = b"0123456789"
_LIVE = shown_in(Shows.LIVE_LOG)


class AttemptLog:
    """Writes one attempt's log file, with secrets hidden."""

    def __init__(self, path: Path, secrets: Secrets | None = None) -> None:
        self._secrets = secrets or Secrets({})
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._room = MOST_BYTES
        self._dropped = 0
        self._torn = b""
        self._tail: deque[bytes] = deque(maxlen=300)
        # Lines that differ only in their digits are the same line with another time stamp.
        self._allowance: dict[bytes, int] = {}
        self._folded: Counter[bytes] = Counter()
        self._examples: dict[bytes, bytes] = {}

    def add_native(self, data: bytes) -> Fault | None:
        """Take the worker's stderr, and return the fault that a line of it tells of, if any."""
        *lines, self._torn = (self._torn + data).split(b"\n")
        if len(self._torn) > _LONGEST_LINE:
            lines.append(self._torn)
            self._torn = b""
        alarms = []
        kept = []
        for line in lines:
            line = line[:_LONGEST_LINE]
            pattern = line.translate(None, _DIGITS)
            allowance = self._allowance.get(pattern)
            if allowance is None:
                match = signatures.find(line.decode(errors="replace"), among=_LIVE)
                if match is not None and match.kind is not FaultKind.HARMLESS:
                    alarms.append(match)
                allowance = 1 if match is not None and match.kind is FaultKind.HARMLESS else _MOST_REPEATS
                if len(self._allowance) >= _MOST_PATTERNS:
                    kept.append(line)
                    continue
                self._examples[pattern] = line
            if allowance:
                self._allowance[pattern] = allowance - 1
                kept.append(line)
            else:
                self._folded[pattern] += 1
        self._tail.extend(kept)
        if kept:
            self.write(b"\n".join(kept) + b"\n")
        # Metal gives its reason a few lines below its first complaint.
        alarm = min(alarms, key=lambda match: match.row, default=None)
        return None if alarm is None else Fault(alarm.kind, alarm.line)

    def write(self, data: bytes, *, always: bool = False) -> None:
        """Append text to the log, unless the log is full and the text is not needed `always`."""
        if len(data) > self._room and not always:
            self._room, self._dropped = 0, self._dropped + len(data)
            return
        self._room -= len(data)
        with contextlib.suppress(OSError):  # The journal reports a full disk.
            text = self._secrets.hide(data.decode(errors="surrogateescape"))
            self._file.write(text.encode(errors="surrogateescape"))

    @property
    def tail(self) -> str:
        """The last lines of the worker's native output."""
        return b"\n".join((*self._tail, self._torn)).decode(errors="replace")

    def close(self) -> None:
        """Write what was left out or folded, and close the file."""
        self.write(self._torn and self._torn + b"\n")
        if self._dropped:
            heading = f"[{self._dropped:,} bytes left out, past the log's limit. The last lines follow.]\n"
            self.write(f"{heading}{self.tail}\n".encode(), always=True)
        for pattern, count in self._folded.most_common(100):
            self.write(f"[{count:,} more like this] ".encode() + self._examples[pattern] + b"\n", always=True)
        self._file.close()
