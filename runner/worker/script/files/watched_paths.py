"""Decides which paths are the script's business, and which code is the user's.

A script's process also writes caches, installs packages and runs our own code. None of that may be undone, and none of
it is an input. Where a spared folder and the project lie one inside the other, the inner one decides.
"""

from __future__ import annotations

import contextlib
import os
import re
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import macml.callbacks
import macml.configs
import macml.runner
from macml.runner.records import file_names
from macml.runner.records.project_paths import ProjectPaths

_CACHES_AT_HOME = (".", "Library/", "tensorflow_datasets/", "scikit_learn_data/")
_SYNCED_DOCUMENTS = re.compile(r"/Library/(Mobile Documents|CloudStorage)/")
_OF_THE_SYSTEM = ("/etc", "/Library", "/System", "/usr/bin", "/usr/lib", "/usr/share", "/var/run")
_CACHE_VARIABLES = ("KERAS_HOME", "MACML_HOME", "XDG_CACHE_HOME", "HF_HOME", "MPLCONFIGDIR", "TFDS_DATA_DIR")
_PARTS_OF_AN_ENVIRONMENT = ("bin", "conda-meta", "etc", "include", "lib", "lib64", "man", "share")
# Bytecode, Git's own files, and the stores of experiment trackers, which keep a record of every start.
_OF_LIBRARIES = re.compile(r"/(__pycache__|\.git|mlruns|mlartifacts|(\.partial-)?mlflow\.db[^/]*|wandb)(/|$)")
_OUR_FILES = re.compile(
    r"/(\.partial-[^/]*|stdin\.(bin|ended)|call\.pickle|fit-\d+-[^/]*\.npz[^/]*"
    r"|events\.jsonl|job\.json|logs/attempt-\d+\.log|\.leftovers|\.taken|\.new-store)$"
)
_OUR_PACKAGES = tuple(
    f"{Path(package.__file__ or '').parent}/" for package in (macml.runner, macml.callbacks, macml.configs)
)
_LIBRARY_CODE = (*map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), "<")
_HOOK_CODE = (f"{Path(__file__).parent}/", f"{_OUR_PACKAGES[1]}patching.py")
_CODE_OF_CELLS = ("<ipython-input-", "<timed ")


class WatchedPaths:
    """Tells the script's files from those of libraries, of the system and of macml."""

    def __init__(self, run_folder: Path, shared_folder: Path, project: ProjectPaths) -> None:
        """`shared_folder` is the folder of the sweep, or the run's own."""
        self.run_folder = run_folder.resolve()
        self.shared_folder = shared_folder.resolve()
        self.project = project
        self._thread = threading.local()
        ours = [
            f"{owner}/{name}/"
            for owner in (self.run_folder, self.shared_folder)
            for name in (file_names.UNDO, file_names.INPUT_LOGS, file_names.SOURCE)
        ]
        self._system = _SparedFolders([*_environment_folders(), *_OUR_PACKAGES, *ours], project)
        self._caches = _SparedFolders(_cache_folders(), project)
        made_by_us = (file_names.CHECKPOINTS, file_names.STEPS, file_names.FIGURES)
        self._our_folders = {str(self.run_folder / name) for name in made_by_us}
        self._temporary_folder = f"{os.path.realpath(tempfile.gettempdir())}/"
        self._temporary_prefixes = (self._temporary_folder, f"{tempfile.gettempdir()}/")
        self._temporary_names: set[str] = set()

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Treat what this thread reads and writes inside the block as ours, and not as the script's."""
        before = self.is_unobserved
        self._thread.is_unobserved = True
        try:
            yield
        finally:
            self._thread.is_unobserved = before

    @property
    def is_unobserved(self) -> bool:
        """Whether this thread is inside an `unobserved` block."""
        return getattr(self._thread, "is_unobserved", False)

    def note_temporary(self, name: Any) -> None:
        """Spare a name that `tempfile` has drawn in the system's folder, since no restart would look for it."""
        parent, last = os.path.split(os.fsdecode(name))
        if f"{os.path.realpath(parent)}/" == self._temporary_folder:
            self._temporary_names.add(last)

    def absolute(self, name: Any) -> str | None:
        """Return `name` as an absolute path with its links intact, or None if it is not the script's to name."""
        if self.is_unobserved or not isinstance(name, str | bytes | os.PathLike):
            return None
        try:
            given = os.fsdecode(name)
            path = os.path.abspath(given)  # noqa: PTH100  `Path.resolve` would follow the links.
        except (OSError, ValueError, TypeError):
            return None
        return None if "://" in given or self._is_of_the_system(path) else path

    def changeable(self, name: Any, *, follow: bool = True) -> str | None:
        """Return the true path of `name` if a restart puts it back. `follow` says whether to follow a last link."""
        if self.absolute(name) is None:
            return None
        given = os.fsdecode(name)
        parent, last = os.path.split(given.rstrip("/"))
        try:
            path = os.path.realpath(given) if follow else str(Path(os.path.realpath(parent), last))
        except (OSError, ValueError):
            return None
        return None if self._is_of_the_system(path) or self._caches.hold(path) else path

    def is_in_a_cache(self, path: str) -> bool:
        """Return whether the absolute path lies where libraries and the system keep files that are no input."""
        return self._caches.hold(path) and not _SYNCED_DOCUMENTS.search(path)

    def is_ours(self, path: str) -> bool:
        """Return whether macml itself writes this absolute path in the folder of the run or the sweep."""
        if not path.startswith(f"{self.shared_folder}/"):
            return False
        return path in self._our_folders or _OUR_FILES.search(path) is not None

    def _is_of_the_system(self, path: str) -> bool:
        """Return whether the absolute path is neither the script's input nor its output."""
        if self._system.hold(path) or self.is_ours(path):
            return True
        for prefix in self._temporary_prefixes if self._temporary_names else ():
            if path.removeprefix(prefix).partition("/")[0] in self._temporary_names:
                return True
        return _OF_LIBRARIES.search("/" + self.project.name_of(path)) is not None


class _SparedFolders:
    """Folders, given as the starts of paths, whose contents are left alone unless they belong to the project."""

    def __init__(self, prefixes: list[str], project: ProjectPaths) -> None:
        self._directory = f"{project.directory}/"
        self._all = tuple(prefixes)
        self._not_around_the_project = tuple(one for one in prefixes if not self._directory.startswith(one))

    def hold(self, path: str) -> bool:
        """Return whether the absolute path is one of the folders, or lies in one."""
        path = f"{path}/"
        return path.startswith(
            self._not_around_the_project if path.startswith(self._directory) else self._all
        )


def _environment_folders() -> list[str]:
    """Return the folders of the Python environment and of the system's devices."""
    folders = [sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib", "scripts")]
    # Not the whole prefix, since `python -m venv .` makes the project itself one.
    for prefix in {sys.prefix, sys.base_prefix, site.getuserbase()}:
        folders += [f"{prefix}/{part}" for part in _PARTS_OF_AN_ENVIRONMENT if prefix != str(Path.cwd())]
    folders += ["/dev", "/proc", "/sys"]
    return [f"{spelling}/" for folder in folders for spelling in {folder, os.path.realpath(folder)}]


def _cache_folders() -> list[str]:
    """Return the starts of the paths under which libraries, applications and the system keep their own files."""
    home = Path("~").expanduser()
    prefixes = [f"{spelling}/{cache}" for spelling in {home, home.resolve()} for cache in _CACHES_AT_HOME]
    named = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), *_OF_THE_SYSTEM]
    return prefixes + [f"{spelling}/" for folder in named for spelling in {folder, os.path.realpath(folder)}]


def calling_frames() -> Iterator[FrameType]:
    """Yield the frames of this thread from the inside out, without those of the hooks that ask."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HOOK_CODE):
            yield frame
        frame = frame.f_back


def is_users_frame(frame: FrameType) -> bool:
    """Return whether a frame runs the script, one of its modules or a cell of its notebook."""
    filename = frame.f_code.co_filename
    if filename.startswith(_CODE_OF_CELLS):
        return True
    return not (filename.startswith(_LIBRARY_CODE + _OUR_PACKAGES) or "/site-packages/" in filename)


def asking_frame(*, directly: bool = False) -> FrameType | None:
    """Return the user's frame on whose behalf the present call is made, or None if there is none.

    What an import or macml does is on nobody's behalf. With `directly`, only the standard library may lie between.
    """
    for frame in calling_frames():
        if is_users_frame(frame):
            return frame
        filename = frame.f_code.co_filename
        if filename.startswith(("<frozen importlib", *_OUR_PACKAGES)):
            return None
        if directly and "/site-packages/" in filename:
            return None
    return None
