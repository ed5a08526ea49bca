"""The copy of a notebook that the run folder keeps, with the outputs of its cells."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.jsonutil import json_default
from nbformat import v4

from macml.runner.records.files import replacing
from macml.runner.records.run_folder import our_file

_SAVE_SECONDS = 5.0
_MARK = "macml"
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\n])", re.MULTILINE)


class Outputs:
    """The notebook as it runs. It is saved as it goes, since a crash leaves no time for that."""

    def __init__(
        self,
        source: Path,
        content: bytes,
        folder: Path,
        unobserved: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Start from the notebook in `content`, without its outputs.

        Saving happens in an `unobserved` block, since it is not the script's doing.
        """
        self._unobserved = unobserved
        stored = json.loads(content)
        cells = list(map(_fresh, stored["cells"]))
        metadata = stored.get("metadata", {}) | {_MARK: {"source": source.name}}
        self.notebook = _as_json({"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells})
        self._source = source
        self._folder = folder
        self._process = os.getpid()
        self._outputs: list[Any] = []
        self._displays: dict[str, list[Any]] = {}
        self._unjoined: list[str] = []
        self._clears_at_next = False
        self._saved_at = 0.0
        self.execution_count = 0
        self._lock = threading.RLock()

    def begin(self, cell: Any, count: int) -> None:
        """Make `cell` the one that gets the outputs from now on, and give it its execution count."""
        with self._lock:
            self._join()
            cell.execution_count = self.execution_count = count
            self._outputs = cell.outputs
            self._clears_at_next = False
        self.save(if_due=True)

    def add(self, kind: str, **fields: Any) -> Any:
        """Append an output of this kind to the running cell, and return it."""
        with self._lock:
            if self._clears_at_next:
                self.clear(wait=False)
            self._join()
            self._outputs.append(output := _as_json({"output_type": kind, **fields}))
            return output

    def write(self, stream: str, text: str) -> None:
        """Add printed text to the running cell's outputs, unless a forked child printed it."""
        if os.getpid() != self._process or not text:
            return
        with self._lock:
            if self._clears_at_next or not self._outputs or self._outputs[-1].get("name") != stream:
                self.add("stream", name=stream, text="")
            self._unjoined.append(text)
        self.save(if_due=True)

    def display(self, data: Mapping[str, Any], metadata: Any, name: str | None, is_update: bool) -> None:
        """Update the earlier displays with this `name`, and add a new one unless this is only an update."""
        fields = {"data": data, "metadata": metadata or {}}
        for earlier in self._displays.get(name or "", ()):
            earlier.update(_as_json(fields))
        if not is_update:
            output = self.add("display_data", **fields)
            if name:
                self._displays.setdefault(name, []).append(output)

    def clear(self, wait: bool) -> None:
        """Remove the running cell's outputs, now or, with `wait`, when the next one comes."""
        with self._lock:
            self._clears_at_next = wait
            if not wait:
                self._unjoined.clear()
                self._outputs.clear()

    def _join(self) -> None:
        """Add the waiting text to the last output. As on a screen, a progress bar leaves only its last state."""
        if self._unjoined:
            head, newline, last = self._outputs[-1].text.rpartition("\n")
            rest = _OVERWRITTEN.sub("", last + "".join(self._unjoined)).replace("\b", "")
            self._outputs[-1].text = head + newline + rest
            self._unjoined.clear()

    def save(self, *, if_due: bool = False) -> None:
        """Write the notebook to the run folder. With `if_due`, do so at most every few seconds."""
        if os.getpid() != self._process or (if_due and time.monotonic() < self._saved_at + _SAVE_SECONDS):
            return
        with self._lock, self._unobserved(), contextlib.suppress(OSError):  # The journal reports a full disk.
            self._saved_at = time.monotonic()
            self._join()
            with replacing(self._path(), private=True) as scratch:
                scratch.write_text(v4.writes(self.notebook), encoding="utf-8", errors="replace")

    def _path(self) -> Path:
        """Return where to save, under another name if a file of the user's has the notebook's own."""
        path = our_file(self._folder, self._source.name)
        is_theirs = path.exists() and (
            path.samefile(self._source) or f'"{_MARK}"'.encode() not in path.read_bytes()
        )
        return path.with_name(f"macml-{path.name}") if is_theirs else path


def _fresh(cell: dict[str, Any]) -> dict[str, Any]:
    """Return a cell as it is before it runs: with an id, its source as one text, and no outputs."""
    fresh = {"id": v4.new_raw_cell().id, "metadata": {}} | cell | {"source": "".join(cell.get("source", ""))}
    return fresh | ({"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {})


def _as_json(value: Any) -> Any:
    """Return a value as a notebook's node that strict JSON can hold. As from a kernel, NaN becomes the text "nan"."""

    def encode(odd: Any) -> Any:
        """Encode bytes, dates and numbers as Jupyter does, and anything else as its text."""
        try:
            return json_default(odd)
        except TypeError:
            return str(odd)

    text = json.dumps(value, default=encode, skipkeys=True)
    return nbformat.from_dict(json.loads(text, parse_constant=lambda name: repr(float(name))))
