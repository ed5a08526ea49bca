"""The encoding that a format-1 run guessed for its table, which it must keep when it resumes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from macml.runner.records.run_folder import log_path

_GUESS = re.compile(rb" is not UTF-8, so it is read as (\S+)\. Set data\.encoding if that is wrong\.")


def with_former_encoding(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 1 stored its guess nowhere but in a line of its first log."""
    data = config["data"]
    if "format" in data or data.get("encoding", "") is not None or not data["_target_"].startswith("macml."):
        return config
    log = log_path(folder, 1)
    guess = _GUESS.search(log.read_bytes()) if log.is_file() else None
    return config | {"data": data | {"encoding": guess[1].decode()}} if guess else config
