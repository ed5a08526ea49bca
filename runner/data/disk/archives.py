"""Unpacks zip and tar archives into the cache, once.

An archive may come from anyone, so only regular files are written, only inside one folder, and only up to
limits on their number and size. It is unpacked under another name and renamed when it is whole, so a kill
never leaves a folder that passes for a finished one.
"""

from __future__ import annotations

import hashlib
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from filelock import FileLock

from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home
from macml.runner.records.notices import tell

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
MAX_FILES = 2_000_000
MAX_BYTES = 100 << 30
MAX_RATIO = 200
ALWAYS_ALLOWED_BYTES = 256 << 20


def is_archive(path: Path) -> bool:
    """Return whether a path is a file with the suffix of a zip or tar archive."""
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def is_stray(name: str) -> bool:
    """Return whether a name is hidden, or is clutter that Finder, Explorer or Jupyter leaves among the data."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "icon\r")


def unpack(archive: Path) -> Path:
    """Unpack an archive into the cache unless it is there already, and return the folder that holds its files."""
    status = archive.stat()
    key = hashlib.sha256(f"{archive}:{status.st_size}:{status.st_mtime_ns}".encode()).hexdigest()[:24]
    folder = cache_home() / "unpacked" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            tell(f"Unpacking {archive.name}, once.")
            scratch = folder.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                _extract(archive, scratch)
                scratch.rename(folder)
            except (
                OSError,
                EOFError,
                RuntimeError,
                tarfile.TarError,
                zipfile.BadZipFile,
                zlib.error,
                lzma.LZMAError,
            ) as error:
                reason = str(error).splitlines()[0]
                raise BadInput(
                    f"{archive} cannot be unpacked ({reason}). Fetch it again, or unpack it yourself."
                ) from None
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    """Write an archive's files into `folder`. Raise BadInput for a link, a path that leads outside, or too much data."""
    room = _bytes_allowed(archive, folder)
    for count, (name, content) in enumerate(_members(archive), 1):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(f"{archive} is refused: its entry {name} points outside the archive.")
        if count > MAX_FILES:
            raise BadInput(
                f"{archive} has more than {MAX_FILES:,} files. Unpack it yourself and name the folder."
            )
        if any(map(is_stray, path.parts)):
            continue
        if content is None:
            raise BadInput(
                f"{archive} is refused: its entry {name} is a link or a device. Unpack it yourself."
            )
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        room -= copy_within_limits(content, target, archive, room)


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Yield the name and the open content of each file in an archive, with None as the content of a link or a device."""
    if archive.name.lower().endswith(".zip"):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    with zipped.open(info) as content:
                        yield info.filename, None if stat.S_ISLNK(info.external_attr >> 16) else content
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if not member.isdir():
                    yield member.name, tar.extractfile(member) if member.isfile() else None


def _bytes_allowed(archive: Path, folder: Path) -> int:
    """Return the most bytes that an archive may unpack to, by its own size and the free disk space."""
    by_ratio = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size)
    return min(MAX_BYTES, by_ratio, int(0.9 * shutil.disk_usage(folder).free))


def copy_within_limits(content: Any, target: Path, archive: Path, room: int | None = None) -> int:
    """Copy a stream to `target` and return its size, or raise BadInput once it passes `room` bytes.

    It counts the bytes that really come, since a header can state any size.
    """
    room = _bytes_allowed(archive, target.parent) if room is None else room
    written = 0
    with target.open("wb") as file:
        while block := content.read(1 << 20):
            written += len(block)
            if written > room:
                raise BadInput(
                    f"{archive} unpacks to more than is allowed: {MAX_RATIO} times its size, {MAX_BYTES >> 30} GB, "
                    "or the free disk space. If that is expected, unpack it yourself."
                )
            file.write(block)
    return written
