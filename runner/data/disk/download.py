"""Fetches a published file once: with progress, checked against its hash, and never half there."""

from __future__ import annotations

import hashlib
import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock

from macml.runner.data.disk.progress import Progress
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home, replacing

CONNECT_SECONDS = 4
STALL_SECONDS = 60


def fetch(url: str, checksum: str) -> Path:
    """The cached file. `checksum` is an algorithm and a digest, as in `sha256:c4a3...`."""
    algorithm, _, expected = checksum.partition(":")
    name = url.rpartition("/")[2]
    target = cache_home() / "downloads" / expected[:12] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    by_hand = "Fetch it another way, and name the folder that holds it with data.root=DIR."
    with FileLock(f"{target}.lock"):
        if target.exists():
            return target
        digest = hashlib.new(algorithm)
        try:
            with (
                urllib.request.urlopen(url, timeout=CONNECT_SECONDS) as response,
                replacing(target) as scratch,
            ):
                # No network must fail at once, but a download under way is worth waiting for.
                if connection := getattr(getattr(response.fp, "raw", None), "_sock", None):
                    connection.settimeout(STALL_SECONDS)
                progress = Progress(f"Downloading {name}", int(response.headers.get("Content-Length") or 0))
                with scratch.open("wb") as file:
                    while block := response.read(1 << 18):
                        file.write(block)
                        digest.update(block)
                        progress.advance(len(block))
                if digest.hexdigest() != expected:
                    raise BadInput(
                        f"{url} arrived damaged: its checksum is not {expected}. Try again. {by_hand}"
                    )
        except BadInput:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BadInput(
                f"{url} cannot be downloaded ({getattr(error, 'reason', error)}). {by_hand}"
            ) from None
    return target
