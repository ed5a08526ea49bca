"""Finds and decodes image files, and keeps the pixels in the cache."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from filelock import FileLock

from macml.runner.codec.pictures import Shape, decode
from macml.runner.data.disk.archives import is_stray
from macml.runner.data.disk.array_files import as_column
from macml.runner.data.disk.progress import Progress
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home, replacing, write_json

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jfif")
UNSUPPORTED = (".heic", ".heif")


def find_files(
    folder: str, suffixes: tuple[str, ...] = SUFFIXES, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield the files with these suffixes at any depth, in name order.

    Paths are strings, which cost a tenth of a `Path`.
    """
    real = os.path.realpath(folder)
    if real in above:
        return  # A link that leads back up.
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise BadInput(f"{folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        if is_stray(entry.name):
            continue
        if entry.is_dir():
            yield from find_files(entry.path, suffixes, (*above, real))
        elif entry.name.lower().endswith(suffixes):
            yield entry.path
        elif suffixes is SUFFIXES and entry.name.lower().endswith(UNSUPPORTED):
            raise BadInput(
                f"{entry.path} is a HEIC image. Convert such files first: sips -s format jpeg FILE --out NEW.jpg"
            )


class ImageFiles:
    """A column of images that are decoded when a batch asks for them."""

    dtype = np.dtype(np.uint8)

    def __init__(self, paths: Sequence[str], shape: Shape) -> None:
        """Keep the paths and the shape of an image, and make the pool of threads that decodes them."""
        self._paths = paths
        self._each = shape
        self.shape = (len(paths), *shape)
        self._pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))

    def __len__(self) -> int:
        """Return the number of images."""
        return len(self._paths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Decode the images of these rows on several threads, and stack them."""
        return np.stack(list(self._pool.map(lambda row: decode(self._paths[row], self._each), rows)))


def listing_key(paths: Sequence[str]) -> str:
    """Return a hash of the files' paths, sizes and times, which changes when any is added, removed, renamed
    or written.
    """
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116
            digest.update(os.fsencode(f"{path}:{status.st_size}:{status.st_mtime_ns}"))
        except OSError:
            digest.update(os.fsencode(path))  # A dead link, which decoding reports.
    return digest.hexdigest()[:24]


def decode_with_cache(
    paths: Sequence[str], shape: Shape, cache_limit: float
) -> tuple[Any, dict[int, str], str]:
    """Return a column of the decoded images, why each broken one is broken, and a hash of the pixels.

    Every image is decoded once before training. The pixels are kept unless they would outgrow the limit.
    """
    stem = cache_home() / "images" / f"{listing_key(paths)}-{'x'.join(map(str, shape))}"
    stem.parent.mkdir(parents=True, exist_ok=True)
    record = stem.with_suffix(".json")
    store = stem.with_suffix(".pixels")
    with FileLock(f"{stem}.lock"):
        if not record.exists():
            keep = len(paths) * int(np.prod(shape)) <= min(
                cache_limit, shutil.disk_usage(stem.parent).free / 2
            )
            with replacing(store) as scratch, scratch.open("wb") as file:
                found = _decode_all(paths, shape, file if keep else None)
            write_json(record, found)
    found = json.loads(record.read_text(encoding="utf-8"))
    broken = {int(row): reason for row, reason in found["broken"].items()}
    if store.exists() and store.stat().st_size == len(paths) * int(np.prod(shape)):
        return as_column(np.memmap(store, np.uint8, "r", shape=(len(paths), *shape))), broken, found["digest"]
    return ImageFiles(paths, shape), broken, found["digest"]


def _decode_all(paths: Sequence[str], shape: Shape, file: Any) -> dict[str, Any]:
    """Decode every image, write its pixels to `file` if there is one, and return the broken images and a digest."""
    broken: dict[int, str] = {}

    def pixels_of(row: int) -> bytes:
        """Return the bytes of one decoded image or, for a broken one, note why and return zeros."""
        try:
            return decode(paths[row], shape).tobytes()
        except BadInput as error:
            broken[row] = str(error).encode(errors="replace").decode()
            return bytes(int(np.prod(shape)))

    digest = hashlib.sha256()
    progress = Progress(f"Decoding {len(paths):,} images, once", len(paths))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # On tiny images the threads would only fight over the interpreter.
        apply: Any = map if shape[0] * shape[1] <= 48 * 48 else pool.map
        for first in range(0, len(paths), 64):
            rows = range(first, min(first + 64, len(paths)))
            block = b"".join(apply(pixels_of, rows))
            digest.update(block)
            if file is not None:
                file.write(block)
            progress.advance(len(rows))
    return {"broken": dict(sorted(broken.items())), "digest": digest.hexdigest()[:16]}
