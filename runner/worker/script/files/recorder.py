"""Writes the undo log for one process, and notices when that reads something which an earlier attempt left."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import sysconfig
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from macml.runner.records import file_names
from macml.runner.records.undo_log import Leftovers, Stamp, UndoLog, copy_whole, stamp_of

_CACHES = (
    "~/.",
    "~/.keras/",
    "~/.cache/",
    "~/Library/Caches/",
    "~/tensorflow_datasets/",
    "~/scikit_learn_data/",
)
_CACHE_VARIABLES = ("KERAS_HOME", "MACML_HOME", "XDG_CACHE_HOME", "HF_HOME", "MPLCONFIGDIR", "TFDS_DATA_DIR")
# Bytecode, and the stores of experiment trackers, which keep a record of every start.
_OF_LIBRARIES = re.compile(r"/(__pycache__|mlruns|mlartifacts|mlflow\.db[^/]*|wandb)(/|$)")
_OURS = re.compile(r"/(\.partial-[^/]*|stdin\.(bin|ended)|call\.pickle|fit-\d+-[^/]*\.npz[^/]*)$")
_NAMES_WE_WRITE = (file_names.SUMMARY, file_names.REPORT, file_names.MODEL, file_names.WEIGHTS)
_LARGEST_COPY_AT_A_CHECK = 16 << 20


class Recorder:
    """No method raises: a file that cannot be recorded is written all the same."""

    def __init__(
        self, folder: Path, shared: Path, on_stale_read: Callable[[str], None] | None = None
    ) -> None:
        """`shared` is the folder of the sweep, or the run's own."""
        folder, shared = folder.resolve(), shared.resolve()
        self._folder, self._log, self._shared = folder, UndoLog(folder), f"{shared}/"
        self._directory, self._on_stale_read = f"{Path.cwd()}/", on_stale_read
        self._busy = threading.local()
        self._ignored = (*_library_folders(self._directory), f"{self._log.folder}/")
        self._our_folders = {
            str(folder / name) for name in (file_names.CHECKPOINTS, file_names.STEPS, file_names.FIGURES)
        }
        self._temporary_folder, self._temporary = f"{os.path.realpath(tempfile.gettempdir())}/", set[str]()
        self._leftovers = Leftovers(shared) if on_stale_read else None
        self._own = set(self._log.histories()) if on_stale_read else set()
        self._backed_up: set[str] = set()
        self._copies: dict[str, list[Path]] = {}
        self._linked: dict[int, Path] = {}
        """By inode, the copies that are only links to a file which may live on under another name."""
        self.held_open: Counter[str] = Counter()
        self.in_loop = False

    def watched(self, name: Any, *, follow: bool = True) -> str | None:
        """The true path, if it is one that a restart puts back."""
        if getattr(self._busy, "now", False) or not isinstance(name, str | bytes | os.PathLike):
            return None
        with contextlib.suppress(OSError, ValueError, TypeError):
            given = os.fsdecode(name)
            if "://" in given or given.startswith(self._ignored):
                return None
            parent, last = os.path.split(given.rstrip("/"))
            path = os.path.realpath(given) if follow else str(Path(os.path.realpath(parent), last))
            is_ours = path.startswith(self._shared) and (_OURS.search(path) or path in self._our_folders)
            is_temporary = path.removeprefix(self._temporary_folder).partition("/")[0] in self._temporary
            is_of_a_library = _OF_LIBRARIES.search("/" + path.removeprefix(self._directory))
            if not (is_ours or is_temporary or is_of_a_library or f"{path}/".startswith(self._ignored)):
                return path
        return None

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """What we write meanwhile is not the script's."""
        before, self._busy.now = getattr(self._busy, "now", False), True
        try:
            with contextlib.suppress(OSError, ValueError):
                yield
        finally:
            self._busy.now = before

    def made_temporary(self, name: Any) -> None:
        """A name that `tempfile` has drawn. No restart would look for it."""
        parent, last = os.path.split(os.fsdecode(name))
        if f"{os.path.realpath(parent)}/" == self._temporary_folder:
            self._temporary.add(last)

    def will_write(self, name: Any) -> str | None:
        """Returns the path to give to `wrote`."""
        path = self.watched(name)
        if path is None or Path(path).is_dir():
            return None
        self._begin(path, in_place=True)
        return path

    def wrote(self, path: str | None) -> None:
        if path is not None:
            with self._recording():
                self._log.end(path)

    def created(self, name: Any) -> str | None:
        """For a file whose name is known only afterwards."""
        if (path := self.watched(name)) is not None and path not in self._own:
            with self._recording():
                self._own.add(path)
                self._log.begin(path, None)
        return path

    def will_create(self, name: Any) -> None:
        if (path := self.watched(name, follow=False)) is not None and not os.path.lexists(path):
            self._begin(path)

    def will_remove(self, name: Any) -> None:
        """A file, or a folder with all that is in it."""
        if (path := self.watched(name, follow=False)) is not None and os.path.lexists(path):
            for each in tree(path):
                self._begin(each)

    def will_rename(self, source: Any, target: Any) -> None:
        old, new = os.fsdecode(source), self.watched(target, follow=False)
        if _OURS.search(old) and os.path.realpath(old).startswith(self._shared):
            return
        self.will_remove(source)
        for each in tree(old) if new is not None else ():
            self._begin(f"{new}{each.removeprefix(old)}")

    def will_connect(self, name: Any) -> None:
        """To a database."""
        if (path := self.watched(name)) is not None and Path(path).name != ":memory:":
            self.will_read(path)
            with self._recording():
                self._log.begin(path, stamp_of(path), database=True)

    def will_read(self, name: Any) -> None:
        leftovers = self._leftovers
        if not (leftovers and leftovers.periods and self._on_stale_read and (path := self.watched(name))):
            return
        with self._recording():
            if (found := stamp_of(path)) is None or found.kind != "file":
                return
            is_data = path.startswith(self._directory) and not path.endswith((".py", ".ipynb"))
            written = found.modified_ns / 1e9
            is_new = written > leftovers.periods[0][0]
            is_of_that_age = is_new and any(began < written <= ended for began, ended in leftovers.periods)
            if path in leftovers.paths or (is_data and is_of_that_age and path not in self._own):
                leftovers.paths.discard(path)
                self._own.add(path)
                self._on_stale_read(path.removeprefix(self._directory))

    def will_exit(self) -> None:
        """Python flushes the files that are still open, too late for us to hear."""
        for path in list(+self.held_open):
            self._begin(path, in_place=True)

    def mark(self) -> None:
        """The supervisor may go back to this moment, so each file's next change needs a copy again."""
        self._backed_up.clear()
        for path in list(+self.held_open):
            with self._recording():
                found = stamp_of(path)
                if found is not None and found.size <= _LARGEST_COPY_AT_A_CHECK:
                    self._begin(path, in_place=True)

    def _begin(self, path: str, *, in_place: bool = False) -> None:
        with self._recording():
            found, parent = stamp_of(path), Path(path).parent
            if found is not None and found.kind == "other":
                return
            if found is None and not parent.exists():  # Native code makes the folders that it needs.
                self._begin(str(parent))
            if parent == self._folder and path not in self._own:
                self._yield_name(Path(path).name)
            self._own.add(path)
            if found is not None and found.kind != "folder":
                with contextlib.suppress(
                    OSError
                ):  # With no copy, the supervisor says that it is not put back.
                    self._back_up(path, found, in_place)
            self._backed_up.add(path)
            self._log.begin(path, found, **({"in_loop": True} if self.in_loop else {}))

    def _back_up(self, path: str, found: Stamp, in_place: bool) -> None:
        inode = os.lstat(path).st_ino
        if in_place and (link := self._linked.pop(inode, None)) is not None and os.path.lexists(link):
            copy_whole(link, link)
        if path in self._backed_up or (copy := self._log.back_up(path, found, by_link=not in_place)) is None:
            return
        if not in_place:
            self._linked[inode] = copy
        copies = self._copies.setdefault(path, [])
        copies += [copy] * (copy not in copies)
        if len(copies) > 3:  # The first stays, for a restart from the beginning.
            copies.pop(1).unlink(missing_ok=True)

    def _yield_name(self, name: str) -> None:
        if name in _NAMES_WE_WRITE or name.endswith(".ipynb"):
            with (self._folder / file_names.TAKEN).open("a", encoding="utf-8") as taken:
                print(name, file=taken)


def tree(path: str) -> Iterator[str]:
    """The path and all that lies under it. Links are not followed."""
    yield path
    for parent, folders, files in () if Path(path).is_symlink() else os.walk(path):
        yield from (f"{parent}/{name}" for name in (*folders, *files))


def _library_folders(directory: str) -> list[str]:
    """Caches and installed packages, unless the project itself lies in one."""
    home = os.path.realpath(Path("~").expanduser())
    named = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), sysconfig.get_path("purelib")]
    folders = [cache.replace("~", home) for cache in _CACHES]
    folders += [f"{os.path.realpath(folder)}/" for folder in (*named, f"{sys.base_prefix}/lib")]
    return [folder for folder in (*folders, "/dev/", "/proc/", "/sys/") if not directory.startswith(folder)]
