"""Hears the files that libraries read and write from native code, which raises no audit event."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from macml.callbacks.patching import shadow, wrap
from macml.runner.records.undo_log import Stamp
from macml.runner.worker.script.after_import import after_import
from macml.runner.worker.script.files.recorder import Recorder

_MOST_SHARDS = 3
"""A TensorFlow checkpoint has one shard for each device that holds variables."""
_STRINGS_TO_TRY = 8
_LONGEST_PATH = 1024

Stock = Callable[..., Any]
Around = Callable[..., Any]


def install(recorder: Recorder) -> None:
    """Wrap each library's functions once the script has imported it."""
    wrappers = _Wrappers(recorder).by_module()
    after_import({"pyarrow": functools.partial(_hear_arrow_files, recorder)})
    after_import({name: functools.partial(_wrap_all, arounds) for name, arounds in wrappers.items()})


class _Wrappers:
    """Builds what goes around each native function. `place` and `keyword` say which argument names the file."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def by_module(self) -> dict[str, dict[str, Around]]:
        """Return, for each module, what to put around which of its functions."""
        recorder = self._recorder
        read = recorder.inputs.note_read
        overwrite = functools.partial(recorder.will_write, from_scratch=True)
        make_folder = functools.partial(recorder.will_create, outcome=Stamp("folder"))
        return {
            "h5py._hl.files": {"File.__init__": self._open_hdf5, "File.close": self._close_hdf5},
            "tensorflow.python.lib.io.file_io": {
                "_pywrap_file_io.BufferedInputStream": _before(read, 0),
                "_pywrap_file_io.WritableFile": self._open_writable,
                "FileIO.close": self._close_gfile,
                "_pywrap_file_io.CopyFile": self._copy,
                "_pywrap_file_io.RenameFile": self._rename,
                "_pywrap_file_io.CreateDir": _before(make_folder, 0),
                "_pywrap_file_io.RecursivelyCreateDir": _before(make_folder, 0),
                "_pywrap_file_io.DeleteFile": _before(recorder.will_remove, 0),
                "_pywrap_file_io.DeleteRecursively": _before(recorder.will_remove, 0),
            },
            "tensorflow.python.lib.io.tf_record": {"TFRecordWriter.__init__": _before(overwrite, 1, "path")},
            "tensorflow.python.ops.gen_io_ops": {
                "write_file": self._writes(0, "filename"),
                "read_file": _before(read, 0, "filename"),
                "restore_v2": _before(self._note_checkpoint, 0, "prefix"),
            },
            "tensorflow.python.ops.gen_dataset_ops": {
                "cache_dataset": _before(recorder.will_cache, 1, "filename"),
                "cache_dataset_v2": _before(recorder.will_cache, 1, "filename"),
                "tensor_dataset": _before(self._note_paths_among, 0, "components"),
                "tensor_slice_dataset": _before(self._note_paths_among, 0, "components"),
            },
            "tensorflow.python.ops.gen_summary_ops": {
                "create_summary_file_writer": self._fills(1, "logdir", is_summary_writer=True)
            },
            "tensorflow.python.checkpoint.functional_saver": {
                "MultiDeviceSaver.save": self._writes(1, "file_prefix", _checkpoint_files)
            },
            "tensorflow.python.data.ops.dataset_ops": {"DatasetV2.save": self._fills(1, "path")},
            "pyarrow.parquet.core": {
                "ParquetWriter.__init__": _before(overwrite, 1, "where"),
                "read_table": _before(read, 0, "source"),
            },
            "pyarrow.dataset": {"write_dataset": self._fills(1, "base_dir")},
            "pyarrow.feather": {
                "write_feather": self._writes(1, "dest"),
                "read_table": _before(read, 0, "source"),
            },
            "pyarrow.csv": {
                "write_csv": self._writes(1, "output_file"),
                "read_csv": _before(read, 0, "input_file"),
            },
            "cv2": {"imwrite": self._writes(0, "filename"), "imread": _before(read, 0, "filename")},
            "safetensors.numpy": {
                "save_file": self._writes(1, "filename"),
                "load_file": _before(read, 0, "filename"),
            },
            "torch.serialization": {"save": self._writes(1, "f")},
        }

    def _writes(
        self, place: int, keyword: str, names: Callable[[Any], Iterable[Any]] = lambda name: [name]
    ) -> Around:
        """Return a wrapper for a function that has written whole files when it returns."""

        def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            given = _argument(args, kwargs, place, keyword)
            paths = [self._recorder.will_write(name, from_scratch=True) for name in names(given)]
            try:
                return stock(*args, **kwargs)
            finally:
                for path in paths:
                    self._recorder.wrote(path)

        return around

    def _fills(self, place: int, keyword: str, *, is_summary_writer: bool = False) -> Around:
        """Return a wrapper for a function that chooses the names of its new files in a folder."""
        recorder = self._recorder

        def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
            folder = recorder.paths.changeable(_argument(args, kwargs, place, keyword))
            if folder is None:
                return stock(*args, **kwargs)
            recorder.will_create(folder, Stamp("folder"))
            present = set(recorder.tree(folder))
            try:
                return stock(*args, **kwargs)
            finally:
                for path in sorted(set(recorder.tree(folder)) - present):
                    if not is_summary_writer:
                        recorder.changed_unheard(path, None)
                    elif f".{os.getpid()}." in path:  # Other runs often log to the same folder.
                        recorder.changed_unheard(path, None, has_ended=False)
                        recorder.held_open[path] += 1

        return around

    def _open_hdf5(
        self, stock: Stock, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        """Stand in for the constructor of `h5py.File`."""
        from_scratch = mode in ("w", "w-", "x")
        if not from_scratch:
            self._recorder.inputs.note_read(name)
        path = self._recorder.will_write(name, from_scratch=from_scratch) if mode != "r" else None
        stock(file, name, mode, *args, **kwargs)
        vars(file)["_recorded_path"] = path

    def _close_hdf5(self, stock: Stock, file: Any) -> None:
        """Stand in for `h5py.File.close`."""
        stock(file)
        self._recorder.wrote(vars(file).pop("_recorded_path", None))

    def _open_writable(self, stock: Stock, *args: Any) -> Any:
        """Stand in for the function by which a `tf.io.gfile.GFile` opens its file for writing."""
        self._recorder.will_write(args[0], from_scratch="w" in os.fsdecode(args[1]))
        return stock(*args)

    def _close_gfile(self, stock: Stock, file: Any) -> None:
        """Stand in for `tf.io.gfile.GFile.close`."""
        was_writing = getattr(file, "_writable_file", None) is not None
        stock(file)
        if was_writing:
            self._recorder.wrote(self._recorder.true_path(file.name))

    def _copy(self, stock: Stock, *args: Any) -> Any:
        """Stand in for the function behind `tf.io.gfile.copy`."""
        self._recorder.inputs.note_read(args[0])
        return self._writes(1, "")(stock, *args)

    def _rename(self, stock: Stock, *args: Any) -> None:
        """Stand in for the function behind `tf.io.gfile.rename`."""
        self._recorder.will_rename(args[0], args[1])
        stock(*args)

    def _note_checkpoint(self, prefix: Any) -> None:
        """Log the files of a TensorFlow checkpoint that is being restored."""
        for name in _checkpoint_files(prefix):
            if os.path.lexists(name):
                self._recorder.inputs.note_read(name)

    def _note_paths_among(self, tensors: Any) -> None:
        """Log the files that a dataset's strings name, which its pipeline will read from native code."""
        for tensor in tensors if isinstance(tensors, list | tuple) else ():
            if _is_eager(tensor) and tensor.dtype.name == "string":
                values = tensor.numpy()
                strings = [values] if isinstance(values, bytes) else values.ravel().tolist()
                # Most strings are text or labels, and there may be millions.
                if any(map(_names_a_file, strings[:: len(strings) // _STRINGS_TO_TRY + 1])):
                    for path in filter(None, map(self._recorder.paths.absolute, strings)):
                        self._recorder.inputs.note_data_file(path)


def _before(notify: Callable[[Any], object], place: int, keyword: str = "") -> Around:
    """Return a wrapper that hands one of the function's arguments to `notify` before the call."""

    def around(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        notify(_argument(args, kwargs, place, keyword))
        return stock(*args, **kwargs)

    return around


def _names_a_file(text: bytes) -> bool:
    """Return whether a string is the path of a file."""
    try:
        return len(text) < _LONGEST_PATH and Path(os.fsdecode(text)).stat().st_size >= 0
    except (OSError, ValueError):
        return False


def _hear_arrow_files(recorder: Recorder, pyarrow: Any) -> None:
    """Replace the class through which pandas writes Parquet, which is native and so cannot be patched."""

    class OSFile(pyarrow.OSFile):
        def __new__(cls, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> OSFile:
            if mode in ("r", "rb"):
                recorder.inputs.note_read(path)
            else:
                recorder.will_write(path, from_scratch="w" in mode)
            return super().__new__(cls, path, mode, *args, **kwargs)

    shadow(pyarrow, OSFile=OSFile)


def _wrap_all(arounds: dict[str, Around], module: Any) -> None:
    """Wrap those of the named functions that this version of the module has."""
    for dotted, around in arounds.items():
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)
        if hasattr(owner, name):  # The script chooses these libraries' versions, and must run with any.
            wrap(owner, name, around)


def _is_eager(value: Any) -> bool:
    """Return whether a value is a TensorFlow tensor that holds its numbers."""
    return type(value).__name__ == "EagerTensor"


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, keyword: str) -> Any:
    """Return one argument of a call, as a plain value if it is a tensor."""
    given: Any = args[place] if place < len(args) else kwargs.get(keyword)
    return given.numpy() if _is_eager(given) else given


def _checkpoint_files(prefix: Any) -> list[str]:
    """Name the files that a TensorFlow checkpoint may have. Its folder may be too large to search."""
    if not isinstance(prefix, str | bytes):  # It is being traced.
        return []
    shards = [(index, count) for count in range(1, _MOST_SHARDS + 1) for index in range(count)]
    endings = [".index", *(f".data-{index:05d}-of-{count:05d}" for index, count in shards)]
    return [os.fsdecode(prefix) + ending for ending in endings]
