"""Loads the user's code from `source/`, and keeps track of what this process has loaded.

The first process to load a project module stores it, and every later one gets that copy: a restart, a later trial of
the sweep, and their children. Python, tracebacks and AutoGraph must all see the same text, so both the import system and
`linecache` are served from here. The code keeps its own file names, so `__file__` is what it is under `python`.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.abc
import importlib.util
import inspect
import linecache
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from macml.callbacks.patching import wrap
from macml.runner.records.stored_source import StoredSource, parse_quietly
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.running.code_reach import CodeReach, StackEntry
from macml.runner.worker.script.running.swept_constants import compile_with_constants


class StoredCode:
    """The user's code as this process runs it. A *unit* is one file of it, or one cell of a notebook."""

    def __init__(self, files: Recorder, script: str | None, constants: Mapping[str, str]) -> None:
        """`constants` are the values that a sweep puts into the `script`."""
        self._files = files
        self._project = files.paths.project
        owners = dict.fromkeys([files.paths.shared_folder, files.paths.run_folder])
        self._stores = [StoredSource(owner, self._project) for owner in owners]
        self._script = script and os.path.realpath(script)
        self._constants = constants
        self._units: dict[str, str] = {}
        """The name of each loaded unit, by the file name that its code objects have."""
        self._texts: dict[str, str | bytes] = {}
        self._trees: dict[str, ast.Module] = {}
        self.unobserved = files.paths.unobserved

    def name_of(self, filename: str) -> str:
        """Return a file's name in the project."""
        return self._project.name_of(os.path.realpath(filename))

    def install(self) -> None:
        """Make imports, `runpy` and `linecache` use the stored code from now on."""
        wrap(SourceFileLoader, "get_code", self._get_code)
        wrap(runpy, "_run_code", self._run_code)
        wrap(linecache, "updatecache", self._update_line_cache)
        sys.meta_path.append(_DeletedModuleFinder(self._is_stored))

    def read(self, filename: str) -> bytes:
        """Return the version of a project file that this run uses, and store it if it is the first to ask."""
        path = os.path.realpath(filename)
        with self._files.paths.unobserved():
            copies = [store.read(path) for store in self._stores]
            content = next((copy for copy in copies if copy is not None), None)
            if content is None:
                content = Path(path).read_bytes()
            for store, copy in zip(self._stores, copies, strict=True):
                if copy is None:
                    with contextlib.suppress(OSError):  # The journal reports a full disk.
                        store.add(path, content)
        return content

    def compile(self, filename: str) -> CodeType:
        """Compile the stored version of a project file, with a sweep's values if it is the script."""
        path = os.path.realpath(filename)
        source = self.read(filename)
        self.add_unit(filename, self.name_of(filename), source)
        self._files.inputs.note_source(filename, source)
        return compile_with_constants(source, filename, self._constants if path == self._script else {})

    def add_unit(self, filename: str, unit: str, text: str | bytes) -> None:
        """Note that the code objects with this file name come from `text`."""
        self._units[filename] = unit
        self._texts[unit] = text

    @property
    def units(self) -> list[str]:
        """The names of the units that this process has loaded so far."""
        return list(self._texts)

    def running_frames(self) -> list[FrameType]:
        """Return the frames of the user's code on this thread's stack, outermost first."""
        frames = []
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_filename in self._units:
                frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def entry_for(self, frame: FrameType) -> StackEntry:
        """Return where one of the `running_frames` stands now."""
        return StackEntry(self._units[frame.f_code.co_filename], frame.f_lineno or 0, frame.f_code.co_name)

    def reach(self, stack: Sequence[StackEntry], more_units: Iterable[str] = ()) -> CodeReach:
        """Work out which code can have run by the end of `stack`, in the loaded units and in `more_units`."""
        return CodeReach({unit: self.tree_of(unit) for unit in (*self.units, *more_units)}, stack)

    def tree_of(self, unit: str) -> ast.Module:
        """Return the syntax tree of a unit, also of one not loaded yet. It is empty if there can be none."""
        if unit not in self._trees:
            try:
                text = self._texts[unit] if unit in self._texts else self.read(self._project.path_of(unit))
                self._trees[unit] = parse_quietly(text)
            except (OSError, SyntaxError, ValueError):
                return ast.Module([], [])
        return self._trees[unit]

    def _is_users(self, filename: str) -> bool:
        """Return whether a file is the user's own code, and not a library's or one that the script generates."""
        if self._script is not None and os.path.realpath(filename) == self._script:
            return True
        path = self._files.paths.changeable(filename)
        return path is not None and "/site-packages/" not in path and not self._files.has_changed(path)

    def _is_stored(self, filename: str) -> bool:
        """Return whether the run or its sweep has a copy of this file."""
        path = os.path.realpath(filename)
        with self._files.paths.unobserved():
            return any(store.read(path) is not None for store in self._stores)

    def _get_code(self, stock: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        """Stand in for `SourceFileLoader.get_code`."""
        return self.compile(loader.path) if self._is_users(loader.path) else stock(loader, name)

    def _run_code(self, stock: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `runpy._run_code`, by which the children of `multiprocessing` run the script anew."""
        if os.path.realpath(code.co_filename) == self._script:
            code = self.compile(code.co_filename)
        return stock(code, *args, **kwargs)

    def _update_line_cache(self, stock: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `linecache.updatecache`, which would read the file as it is now."""
        text = self._texts.get(self._units.get(filename, ""))
        if not isinstance(text, bytes):
            return stock(filename, *args, **kwargs)
        lines = [f"{line}\n" for line in importlib.util.decode_source(text).removesuffix("\n").split("\n")]
        linecache.cache[filename] = (len(text), None, lines, filename)  # With no time, it never expires.
        return lines


class _DeletedModuleFinder(importlib.abc.MetaPathFinder):
    """Finds a stored module that the user has since renamed or deleted. It is asked after all other finders."""

    def __init__(self, is_stored: Callable[[str], bool]) -> None:
        self._is_stored = is_stored

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of the stored module with this name, if there is one."""
        last = fullname.rpartition(".")[2]
        for folder in path or ([""] if "" in sys.path else sys.path[:1]):
            for location in (f"{folder or '.'}/{last}/__init__.py", f"{folder or '.'}/{last}.py"):
                if self._is_stored(location):
                    return importlib.util.spec_from_file_location(fullname, location)
        return None
