"""Logs what a script writes to SQLite databases, one transaction at a time.

SQLite writes from native code, and several programs often share one database. So a connection is made of a subclass
that logs a change from the first statement that may write until the transaction has ended. What another program commits
between two of those shows in the log, and the database is then left alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

from macml.callbacks.patching import shadow, wrap
from macml.runner.records import file_names
from macml.runner.records.undo_log import DATABASE_COMPANIONS
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder
from macml.runner.worker.script.files.watched_paths import WatchedPaths

_PLACE_OF_FACTORY = 5
_LONGEST_WAIT_SECONDS = 120.0
_STATEMENT_METHODS = ("execute", "executemany", "executescript")
_ENDING_METHODS = ("commit", "rollback", "close", "__exit__")
# The change of such a statement ends with the connection's next call.
_WRITES_AS_ITS_ROWS_ARE_READ = re.compile(r"journal_mode\s*=|wal_checkpoint|\breturning\b", re.IGNORECASE)


def install(recorder: Recorder) -> None:
    """Wrap `sqlite3.connect` once the script has imported it."""

    def connect(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = _file_of(args[0] if args else kwargs.get("database"))
        if name is not None:
            _wait_for_a_new_store(recorder.paths)
        if name is None or recorder.paths.changeable(name) is None or len(args) > _PLACE_OF_FACTORY:
            return stock(*args, **kwargs)
        recorder.inputs.note_read(name)
        recorder.inputs.note_read(f"{name}-wal")
        database = _Database(recorder, os.path.realpath(name))
        kwargs["factory"] = _logging_connection(kwargs.get("factory", sys.modules["sqlite3"].Connection))
        with database.creating():
            connection = stock(*args, **kwargs)
        connection._macml_database = database
        return connection

    def patch(sqlite3: Any) -> None:
        wrap(sqlite3.dbapi2, "connect", connect)
        shadow(sqlite3, connect=sqlite3.dbapi2.connect)

    after_import({"sqlite3": patch})


def _wait_for_a_new_store(paths: WatchedPaths) -> None:
    """Wait while the supervisor creates the MLflow store, which may be the very database that the script opens."""
    lock = paths.run_folder / file_names.NEW_STORE_LOCK
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with paths.unobserved(), contextlib.suppress(FileNotFoundError), lock.open("rb") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.05)


def _file_of(database: Any) -> str | None:
    """Return the file that an argument of `connect` names, or None for a database in memory."""
    if not isinstance(database, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(database)
    if name.startswith("file:"):
        name = "" if "mode=memory" in name else unquote(urlsplit(name).path)
    return None if name in ("", ":memory:") else name


class _Database:
    """The files of one database, as one connection writes them."""

    def __init__(self, recorder: Recorder, path: str) -> None:
        self._recorder = recorder
        self._paths = [path, *(path + ending for ending in DATABASE_COMPANIONS)]
        self._is_writing = False
        self._has_written = False

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Log the empty file that connecting inside the block makes, if there is no database yet."""
        path = None if os.path.lexists(self._paths[0]) else self._recorder.will_write(self._paths[0])
        try:
            yield
        finally:
            self._recorder.wrote(path)

    def begin(self) -> None:
        """Log the start of a change, unless one is under way."""
        if not self._is_writing:
            self._is_writing = True
            for path in self._paths:
                self._recorder.will_write(path)
        if not self._has_written:
            self._has_written = True
            self._recorder.held_open.update(
                self._paths
            )  # Python may close it as it exits, too late for us to hear.

    def begin_closing(self) -> None:
        """Log the start of the change that closing makes, which empties the write-ahead log."""
        if self._has_written:
            self.begin()
            self._has_written = False
            self._recorder.held_open.subtract(self._paths)

    def end_unless_in_transaction(self, connection: Any) -> None:
        """Log the end of the change, once no transaction holds it open."""
        with contextlib.suppress(sys.modules["sqlite3"].ProgrammingError):  # The connection is closed.
            if connection.in_transaction:
                return
        if self._is_writing:
            self._is_writing = False
            for path in self._paths:
                self._recorder.wrote(path)


def _logged(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of a connection or a cursor, so that what it writes is logged."""
    runs_sql = stock.__name__ in _STATEMENT_METHODS
    is_finalizing = sys.is_finalizing

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        connection = getattr(self, "connection", self)
        database = getattr(connection, "_macml_database", None)
        if database is None or is_finalizing():
            return stock(self, *args, **kwargs)
        if runs_sql and not _only_reads(stock.__name__, args):
            database.begin()
        elif stock.__name__ == "close":
            database.begin_closing()
        try:
            return stock(self, *args, **kwargs)
        finally:
            if not (runs_sql and args and _WRITES_AS_ITS_ROWS_ARE_READ.search(str(args[0]))):
                database.end_unless_in_transaction(connection)

    return method


def _only_reads(method: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether a call runs a single query."""
    return method == "execute" and bool(arguments) and str(arguments[0]).lstrip()[:6].upper() == "SELECT"


@functools.cache
def _logging_cursor(base: Any) -> Any:
    """Return a subclass of a cursor class whose statements are logged. Any other factory is returned as it is."""
    if not isinstance(base, type):
        return base
    return type(base.__name__, (base,), {name: _logged(getattr(base, name)) for name in _STATEMENT_METHODS})


@functools.cache
def _logging_connection(base: Any) -> Any:
    """Return a factory of connections like those of `base`, whose statements are logged."""
    sqlite3 = sys.modules["sqlite3"]
    parent: Any = base if isinstance(base, type) else sqlite3.Connection
    methods = {name: _logged(getattr(parent, name)) for name in (*_STATEMENT_METHODS, *_ENDING_METHODS)}

    def cursor(self: Any, *args: Any, **kwargs: Any) -> Any:
        if parent.cursor is not sqlite3.Connection.cursor:
            return parent.cursor(self, *args, **kwargs)
        factory = args[0] if args else kwargs.get("factory", sqlite3.Cursor)
        return parent.cursor(self, _logging_cursor(factory))

    def close_when_dropped(self: Any) -> None:
        try:  # noqa: SIM105  As Python exits, `contextlib` may be gone.
            methods["close"](self)
        except Exception:  # Another thread made it, and so Python closes it.
            pass

    return type(parent.__name__, (parent,), methods | {"cursor": cursor, "__del__": close_when_dropped})
