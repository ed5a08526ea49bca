"""Arrays in .npy, .npz and IDX files. Large ones stay on disk."""

from __future__ import annotations

import gzip
import hashlib
import mmap
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from macml.runner.data.disk.archives import copy_within_limits
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home, replacing

IN_MEMORY_BYTES = 16 << 20
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
UNREADABLE = (OSError, EOFError, ValueError, KeyError, struct.error, zipfile.BadZipFile, zlib.error)


class MappedArray:
    """A memory-mapped array that gives its pages back after each read, so that memory stays flat."""

    def __init__(self, array: np.memmap) -> None:
        """Wrap a memory-mapped array, whose values are then given in native byte order."""
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")

    def __len__(self) -> int:
        """Return the number of examples."""
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Return a copy of these rows, read a few at a time."""
        if isinstance(rows, slice):
            return self._read(rows)
        # The kernel may map megabytes around each scattered row.
        return np.concatenate([self._read(rows[i : i + 16]) for i in range(0, max(1, len(rows)), 16)])

    def _read(self, rows: Any) -> np.ndarray:
        """Copy these rows out of the file, and then release the mapped pages."""
        values = np.array(self._array[rows], dtype=self.dtype)
        if (mapping := getattr(self._array, "_mmap", None)) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
        return values


def as_column(array: np.ndarray) -> Any:
    """Copy a small memory-mapped array into memory, where the graph can gather from it, and wrap a large one
    to stay on disk.
    """
    if not isinstance(array, np.memmap):
        return array
    if array.nbytes > IN_MEMORY_BYTES and array.mode == "r":
        return MappedArray(array)
    return np.array(array, dtype=array.dtype.newbyteorder("="))


def read_arrays(path: Path) -> dict[str, Any]:
    """Return the arrays of an .npz file by name, or the one array of an .npy or IDX file under the name `x`."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                return {name[:-4]: _read_npz_member(path, archive, name) for name in names}
        if magic.startswith(b"\x1f\x8b"):
            with gzip.open(path) as packed:
                return read_arrays(_unpacked(path, "", packed))
        if magic == b"\x93NUMPY":
            return {"x": as_column(np.load(path, mmap_mode="r", allow_pickle=False))}
        if magic.startswith(b"\0\0"):
            return {"x": _read_idx(path)}
    except BadInput:
        raise
    except UNREADABLE as error:
        if "object" in str(error).lower():
            raise BadInput(f"{path} holds pickled Python objects. Save arrays of numbers instead.") from None
        raise BadInput(f"{path} is damaged or cut short ({error}). Save or download it again.") from None
    raise BadInput(f"{path} is not an .npy, .npz or IDX file.")


def read_array(path: Path) -> Any:
    """Return the only array in a file, or raise BadInput if it holds several."""
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise BadInput(f"{path} holds {len(arrays)} arrays ({', '.join(arrays)}), but one is needed here.")
    return next(iter(arrays.values()))


def _read_npz_member(path: Path, archive: zipfile.ZipFile, name: str) -> Any:
    """Read one array of an .npz file: into memory if it is small, or else mapped from a copy in the cache."""
    with archive.open(name) as packed:
        if archive.getinfo(name).file_size <= IN_MEMORY_BYTES:
            return np.lib.format.read_array(packed, allow_pickle=False)
        return read_array(_unpacked(path, name, packed))


def _unpacked(path: Path, member: str, packed: IO[bytes] | gzip.GzipFile) -> Path:
    """Decompress a stream into the cache unless it is there already, and return the path of that copy."""
    status = path.stat()
    key = hashlib.sha256(f"{path}:{member}:{status.st_size}:{status.st_mtime_ns}".encode()).hexdigest()[:24]
    target = cache_home() / "arrays" / key
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as scratch:
            copy_within_limits(packed, scratch, path)
    return target


def _read_idx(path: Path) -> Any:
    """Return the array in an IDX file, which is MNIST's format."""
    with path.open("rb") as file:
        _, kind, rank = struct.unpack(">HBB", file.read(4))
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    return as_column(np.memmap(path, np.dtype(IDX_TYPES[kind]), "r", offset=4 + 4 * rank, shape=shape))
