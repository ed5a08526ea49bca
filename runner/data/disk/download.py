"""Fetches a published file once: with progress, going on where it broke off, and checked against its hash."""

from __future__ import annotations

import hashlib
import shutil
import urllib.parse
import urllib.request
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock

from macml.runner.data.disk.progress import Progress
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home

# No network must fail at once, but a download under way is worth waiting for.
CONNECT_SECONDS = 4
STALL_SECONDS = 60
_BLOCK_BYTES = 1 << 16
_BY_HAND = "Fetch it another way, and name the folder that holds it with data.root=DIR."


def fetch(url: str, checksum: str) -> Path:
    """Download a file into the cache unless it is there, verify it, and return its path.

    `checksum` is an algorithm and a digest, as in `sha256:c4a3...`.
    """
    algorithm, _, expected = checksum.partition(":")
    name = url.rpartition("/")[2]
    target = cache_home() / "downloads" / expected[:12] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            part = target.with_name(f"{name}.part")
            _download_to(url, part)
            if _digest(part, algorithm) != expected:
                part.unlink()
                raise BadInput(
                    f"{url} arrived damaged: its checksum is not {expected}. Try again. {_BY_HAND}"
                )
            part.replace(target)
    return target


def _download_to(url: str, part: Path) -> None:
    """Download `url` into the file `part`, asking for the rest again for as long as each try gets further."""
    from urllib3.exceptions import HTTPError

    while True:
        before = _size(part)
        try:
            if url.startswith("file:"):
                shutil.copyfile(urllib.request.url2pathname(urllib.parse.urlsplit(url).path), part)
            else:
                _append_the_rest(url, part)
            return
        except (OSError, ValueError, HTTPError) as error:
            if _size(part) <= before:
                kept = " The partial download is kept, and the next run continues it." if _size(part) else ""
                raise BadInput(
                    f"{url} cannot be downloaded ({_first_cause(error)}).{kept} {_BY_HAND}"
                ) from None


def _append_the_rest(url: str, part: Path) -> None:
    """Request the bytes of `url` that `part` does not have yet, and append them, showing progress."""
    # It brings certifi's certificates, and python.org's Python has none of its own.
    import requests

    headers = {"Range": f"bytes={_size(part)}-", "Accept-Encoding": "identity"}
    with requests.get(
        url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, STALL_SECONDS)
    ) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and part.exists():
            return  # All of it had arrived.
        response.raise_for_status()
        with part.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            progress = Progress(f"Downloading {part.stem}", total)
            progress.advance(file.tell())
            # Raw, since some servers call a .gz file's compression an encoding, which requests would undo.
            for block in response.raw.stream(_BLOCK_BYTES, decode_content=False):
                progress.advance(file.write(block))


def _size(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def _digest(path: Path, algorithm: str) -> str:
    """Return the hex digest of a file under the named hash algorithm."""
    digest = hashlib.new(algorithm)
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _first_cause(error: BaseException) -> BaseException:
    """Return the exception at the root of a chain of exceptions."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return error
