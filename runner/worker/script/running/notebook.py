"""Runs a notebook's cells as Jupyter would, and keeps a copy with their outputs in the run folder."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from nbformat import v4
from traitlets.config import Config

from macml.callbacks import events as e
from macml.callbacks.patching import wrap
from macml.runner.policy.constants import Replace
from macml.runner.records.files import replacing
from macml.runner.records.run_folder import our_file
from macml.runner.worker.link import Link, overhear
from macml.runner.worker.script.running.figures import keep_windows_shut
from macml.runner.worker.script.running.stored_code import StoredCode
from macml.runner.worker.script.running.swept_constants import check_replaced

_INLINE = "module://matplotlib_inline.backend_inline"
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
        """`content` is the notebook to run. Saving happens in an `unobserved` block, since it is not the script's."""
        self._unobserved = unobserved
        stored = json.loads(content)
        cells = list(map(_fresh, stored["cells"]))
        metadata = stored.get("metadata", {}) | {_MARK: {"source": source.name}}
        self.notebook = nbformat.from_dict(
            {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        )
        self._source, self._folder, self._process = source, folder, os.getpid()
        self._outputs: list[Any] = []
        self._displays: dict[str, list[Any]] = {}
        self._unjoined: list[str] = []
        self._clears_at_next, self._saved_at, self.execution_count = False, 0.0, 0
        self._lock = threading.RLock()

    def begin(self, cell: Any, count: int) -> None:
        with self._lock:
            self._join()
            cell.execution_count = self.execution_count = count
            self._outputs, self._clears_at_next = cell.outputs, False
        self.save(if_due=True)

    def add(self, kind: str, **fields: Any) -> Any:
        with self._lock:
            if self._clears_at_next:
                self.clear(wait=False)
            self._join()
            self._outputs.append(output := nbformat.from_dict({"output_type": kind, **fields}))
            return output

    def write(self, stream: str, text: str) -> None:
        if os.getpid() != self._process or not text:
            return
        with self._lock:
            if self._clears_at_next or not self._outputs or self._outputs[-1].get("name") != stream:
                self.add("stream", name=stream, text="")
            self._unjoined.append(text)
        self.save(if_due=True)

    def display(self, data: Mapping[str, Any], metadata: Any, name: str | None, is_update: bool) -> None:
        fields = {"data": _as_json(data), "metadata": metadata or {}}
        for earlier in self._displays.get(name or "", ()):
            earlier.update(nbformat.from_dict(fields))
        if not is_update:
            output = self.add("display_data", **fields)
            if name:
                self._displays.setdefault(name, []).append(output)

    def clear(self, wait: bool) -> None:
        with self._lock:
            self._clears_at_next = wait
            if not wait:
                self._unjoined.clear()
                self._outputs.clear()

    def _join(self) -> None:
        """As on a screen, a progress bar leaves only its last state."""
        if self._unjoined:
            head, newline, last = self._outputs[-1].text.rpartition("\n")
            rest = _OVERWRITTEN.sub("", last + "".join(self._unjoined)).replace("\b", "")
            self._outputs[-1].text = head + newline + rest
            self._unjoined.clear()

    def save(self, *, if_due: bool = False) -> None:
        if os.getpid() != self._process or (if_due and time.monotonic() < self._saved_at + _SAVE_SECONDS):
            return
        with self._lock, self._unobserved(), contextlib.suppress(OSError):  # The journal reports a full disk.
            self._saved_at = time.monotonic()
            self._join()
            with replacing(self._path(), private=True) as scratch:
                scratch.write_text(v4.writes(self.notebook, default=str), encoding="utf-8", errors="replace")

    def _path(self) -> Path:
        path = our_file(self._folder, self._source.name)
        is_theirs = path.exists() and (
            path.samefile(self._source) or f'"{_MARK}"'.encode() not in path.read_bytes()
        )
        return path.with_name(f"macml-{path.name}") if is_theirs else path


def run(
    path: Path, code: StoredCode, constants: Mapping[str, str], folder: Path, link: Link, *, is_trial: bool
) -> None:
    """Run the code cells of the notebook's stored version in order, with a sweep's `constants` replaced."""
    outputs = Outputs(path, code.read(str(path)), folder, code.unobserved)
    os.environ["MPLBACKEND"] = _INLINE
    if is_trial:
        keep_windows_shut(_INLINE)
    shell, replace = _shell(outputs), Replace(constants)
    shell.ast_transformers.append(replace)
    _register_cells(shell, code, code.name_of(str(path)))
    os.chdir(path.parent)

    def on_event(event: e.Event) -> None:
        """A fault or a stop may end the process from inside a cell."""
        if isinstance(event, e.ErrorRaised) and is_running:
            name, _, value = event.message.partition(": ")
            outputs.add(
                "error", ename=name, evalue=value, traceback=(event.traceback or event.message).splitlines()
            )
        if isinstance(event, e.ErrorRaised | e.JobEnded | e.FaultSeen):
            outputs.save()

    is_running = True
    overhear(link, on_event)
    try:
        for cell in outputs.notebook.cells:
            tags = cell.metadata.get("tags", ())
            if cell.cell_type == "code" and cell.source.strip() and "skip-execution" not in tags:
                outputs.begin(cell, shell.execution_count)
                result = shell.run_cell(cell.source, store_history=True)
                if "raises-exception" not in tags:
                    result.raise_error()
    finally:
        is_running = False
        outputs.save()
    check_replaced(replace, constants)


def _register_cells(shell: Any, code: StoredCode, notebook: str) -> None:
    """Tell `code` of each cell's Python as the shell compiles it."""
    numbers = itertools.count(1)

    def cache(stock: Callable[..., str], python: str, *args: Any, **kwargs: Any) -> str:
        filename = stock(python, *args, **kwargs)
        code.add_unit(filename, f"cell {next(numbers)} of {notebook}", python)
        return filename

    wrap(shell.compile, "cache", cache)


def _shell(outputs: Outputs) -> Any:
    showing = threading.local()

    def show(data: Mapping[str, Any], prefix: str = "") -> None:
        """On our stdout too, where a figure has only its name."""
        showing.now = True
        try:
            if "text/plain" in data:
                print(prefix + data["text/plain"])
        finally:
            showing.now = False

    class Publisher(DisplayPublisher):
        def publish(
            self,
            data: Any,
            metadata: Any = None,
            *_: Any,
            transient: Any = None,
            update: bool = False,
            **__: Any,
        ) -> None:
            outputs.display(data, metadata, (transient or {}).get("display_id"), update)
            show({} if update else data)

        def clear_output(self, wait: bool = False) -> None:
            outputs.clear(wait)

    class Result(DisplayHook):
        def write_output_prompt(self) -> None:
            """The prompt is part of the result."""

        def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
            count = outputs.execution_count
            outputs.add(
                "execute_result", data=_as_json(format_dict), metadata=md_dict or {}, execution_count=count
            )
            show(format_dict, f"Out[{count}]: ")

    class Shell(InteractiveShell):
        def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
            outputs.add("error", ename=etype.__name__, evalue=str(evalue), traceback=list(stb))

        def enable_gui(self, gui: str | None = None) -> None:
            """There is no window, so there is no event loop."""

        def enable_matplotlib(self, gui: str | None = None) -> Any:
            return super().enable_matplotlib("inline")

    def heard_as(name: str) -> Callable[..., Any]:
        def write(stock: Callable[[str], int], text: str) -> int:
            count = stock(text)
            if not getattr(showing, "now", False):
                outputs.write(name, text)
            return count

        return write

    for name in ("stdout", "stderr"):
        wrap(getattr(sys, name), "write", heard_as(name))
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    return Shell.instance(config=config, display_pub_class=Publisher, displayhook_class=Result)


def _fresh(cell: dict[str, Any]) -> dict[str, Any]:
    fresh = {"id": v4.new_raw_cell().id, "metadata": {}} | cell | {"source": "".join(cell.get("source", ""))}
    return fresh | ({"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {})


def _as_json(data: Mapping[str, Any]) -> dict[str, Any]:
    return {
        kind: base64.b64encode(one).decode() if isinstance(one, bytes) else one for kind, one in data.items()
    }
