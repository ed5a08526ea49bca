"""Tells the recorder of each change to a file: by Python's audit events, and by wrappers where native code writes."""

from __future__ import annotations

import atexit
import builtins
import functools
import io
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from macml.callbacks.patching import shadow, wrap
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder, tree

_FOR_CHILDREN = "MACML_UNDO_LOG"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MOST_SHARDS = 3
"""Of a TensorFlow checkpoint: one for each device that holds variables."""

Stock = Callable[..., Any]
Around = Callable[..., Any]


def record(folder: Path, shared: Path, on_stale_read: Callable[[str], None] | None = None) -> Recorder:
    """From now on, in this process and in every Python that it starts."""
    os.environ[_FOR_CHILDREN] = json.dumps([str(folder), str(shared)])
    recorder = Recorder(folder, shared, on_stale_read)
    _hear_audit_events(recorder)
    _hear_closing(recorder)
    atexit.register(recorder.will_exit)
    after_import({"pyarrow": functools.partial(_hear_arrow_files, recorder)})
    after_import(
        {name: functools.partial(_wrap_all, arounds) for name, arounds in _native_writers(recorder).items()}
    )
    return recorder


def record_in_a_child() -> None:
    if folders := os.environ.get(_FOR_CHILDREN):
        record(*map(Path, json.loads(folders)))  # type: ignore[arg-type]


def _hear_audit_events(recorder: Recorder) -> None:
    def opening(name: Any, mode: str | None, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            recorder.will_read(name)
        if flags & _WRITES:
            recorder.will_write(name)

    def removing(name: Any, folder: int | None = None) -> None:
        if folder in (None, -1):  # `rmtree` removes by descriptor, and has named its whole tree before.
            recorder.will_remove(name)

    def changing(name: Any, *_: Any) -> None:
        recorder.will_write(name)

    handlers: dict[str, Callable[..., None]] = {
        "open": opening,
        "os.remove": removing,
        "os.rmdir": removing,
        "shutil.rmtree": removing,
        "os.truncate": changing,
        "os.utime": changing,
        "os.mkdir": lambda name, *_: recorder.will_create(name),
        "os.link": lambda _, name, *rest: recorder.will_create(name),
        "os.symlink": lambda _, name, *rest: recorder.will_create(name),
        "os.rename": lambda old, new, *_: recorder.will_rename(old, new),
        "sqlite3.connect": recorder.will_connect,
        "tempfile.mkstemp": recorder.made_temporary,
        "tempfile.mkdtemp": recorder.made_temporary,
    }

    is_finalizing = sys.is_finalizing

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and not is_finalizing():
            handlers[event](*arguments)

    sys.addaudithook(hook)


def _hear_closing(recorder: Recorder) -> None:
    """No audit event says how the script left a file, and only that tells its writing from another program's."""
    stock, is_finalizing = io.open, sys.is_finalizing

    def opening(file: Any, *args: Any, **kwargs: Any) -> Any:
        opened = stock(file, *args, **kwargs)
        raw = None if is_finalizing() else getattr(getattr(opened, "buffer", opened), "raw", None)
        if raw is not None and raw.writable() and (path := recorder.watched(file)) is not None:
            _follow(raw, path, recorder)
        return opened

    # Like the built-in, and unlike a function, a partial does not become a method when a class holds it.
    builtins.open = io.open = functools.update_wrapper(functools.partial(opening), stock)
    vars(io.open)["autograph_info__"] = None


def _follow(raw: io.FileIO, path: str, recorder: Recorder) -> None:
    # A file that is never closed is flushed as Python exits, when this module's globals may be gone.
    own, stock, is_finalizing = vars(raw), io.FileIO, sys.is_finalizing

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
        was_exact = own.pop("write", None)
        del own["close"], own["fileno"]
        raw.close()
        recorder.held_open[path] -= 1
        if not (was_exact or recorder.held_open[path] or is_finalizing()):
            recorder.wrote(path)

    own.update(close=close, fileno=fileno)
    # Logs are what programs share, often while they hold them open. So each append is recorded.
    if "a" in raw.mode and not recorder.held_open[path]:
        own["write"] = write
        recorder.wrote(path)
    recorder.held_open[path] += 1


def _native_writers(recorder: Recorder) -> dict[str, dict[str, Around]]:
    """For each module, what to put around which of its functions."""

    def before(notify: Callable[[Any], object], place: int, keyword: str = "") -> Around:
        def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            notify(_argument(args, kwargs, place, keyword))
            return stock(*args, **kwargs)

        return around

    def writes(
        place: int, keyword: str = "", names: Callable[[Any], Iterable[Any]] = lambda name: [name]
    ) -> Around:
        def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            paths = list(map(recorder.will_write, names(_argument(args, kwargs, place, keyword))))
            try:
                return stock(*args, **kwargs)
            finally:
                for path in paths:
                    recorder.wrote(path)

        return around

    def fills(place: int, keyword: str, is_its_own: Callable[[str], bool] = bool) -> Around:
        """It chooses the names of its files in a folder."""

        def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            if (folder := recorder.watched(_argument(args, kwargs, place, keyword))) is None:
                return stock(*args, **kwargs)
            recorder.will_create(folder)
            present = set(tree(folder))
            try:
                return stock(*args, **kwargs)
            finally:
                for path in filter(is_its_own, sorted(set(tree(folder)) - present)):
                    recorder.created(path)
                    recorder.held_open[path] += "tfevents" in path

        return around

    def opens_hdf5(stock: Stock, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "w":
            recorder.will_read(name)
        path = recorder.will_write(name) if mode != "r" else None
        stock(file, name, mode, *args, **kwargs)
        vars(file)["_recorded_path"] = path

    def closes_hdf5(stock: Stock, file: Any) -> None:
        stock(file)
        recorder.wrote(vars(file).pop("_recorded_path", None))

    def renames(stock: Stock, old: Any, new: Any, *args: Any) -> None:
        recorder.will_rename(old, new)
        stock(old, new, *args)

    return {
        "h5py._hl.files": {"File.__init__": opens_hdf5, "File.close": closes_hdf5},
        "tensorflow.python.lib.io.file_io": {
            "_pywrap_file_io.BufferedInputStream": before(recorder.will_read, 0),
            "_pywrap_file_io.WritableFile": before(recorder.will_write, 0),
            "_pywrap_file_io.CopyFile": writes(1),
            "_pywrap_file_io.RenameFile": renames,
            "_pywrap_file_io.CreateDir": before(recorder.will_create, 0),
            "_pywrap_file_io.RecursivelyCreateDir": before(recorder.will_create, 0),
            "_pywrap_file_io.DeleteFile": before(recorder.will_remove, 0),
            "_pywrap_file_io.DeleteRecursively": before(recorder.will_remove, 0),
        },
        "tensorflow.python.lib.io.tf_record": {
            "TFRecordWriter.__init__": before(recorder.will_write, 1, "path")
        },
        "tensorflow.python.ops.gen_io_ops": {"write_file": writes(0, "filename")},
        "tensorflow.python.ops.gen_summary_ops": {
            "create_summary_file_writer": fills(1, "logdir", lambda path: f".{os.getpid()}." in path)
        },
        "tensorflow.python.checkpoint.functional_saver": {
            "MultiDeviceSaver.save": writes(1, "file_prefix", _checkpoint_files)
        },
        "tensorflow.python.data.ops.dataset_ops": {"DatasetV2.save": fills(1, "path")},
        "pyarrow.parquet.core": {
            "ParquetWriter.__init__": before(recorder.will_write, 1, "where"),
            "read_table": before(recorder.will_read, 0, "source"),
        },
        "pyarrow.dataset": {"write_dataset": fills(1, "base_dir")},
        "pyarrow.feather": {"write_feather": writes(1, "dest")},
        "pyarrow.csv": {"write_csv": writes(1, "output_file")},
        "cv2": {"imwrite": writes(0, "filename")},
        "safetensors.numpy": {"save_file": writes(1, "filename")},
        "torch.serialization": {"save": writes(1, "f")},
    }


def _hear_arrow_files(recorder: Recorder, pyarrow: Any) -> None:
    """pandas writes Parquet through this class, which is native and so cannot be patched."""

    class OSFile(pyarrow.OSFile):
        def __new__(cls, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> OSFile:
            (recorder.will_read if mode in ("r", "rb") else recorder.will_write)(path)
            return super().__new__(cls, path, mode, *args, **kwargs)

    shadow(pyarrow, OSFile=OSFile)


def _wrap_all(arounds: dict[str, Around], module: Any) -> None:
    for dotted, around in arounds.items():
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)
        if hasattr(owner, name):  # The script chooses these libraries' versions, and must run with any.
            wrap(owner, name, around)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, keyword: str) -> Any:
    given: Any = args[place] if place < len(args) else kwargs.get(keyword)
    return given.numpy() if type(given).__name__ == "EagerTensor" else given


def _checkpoint_files(prefix: Any) -> list[str]:
    """Named, and not searched for, since their folder may be large."""
    if not isinstance(prefix, str | bytes):  # It is being traced.
        return []
    shards = [(index, count) for count in range(1, _MOST_SHARDS + 1) for index in range(count)]
    ends = [".index", *(f".data-{index:05d}-of-{count:05d}" for index, count in shards)]
    return [os.fsdecode(prefix) + end for end in ends]
