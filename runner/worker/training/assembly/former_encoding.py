"""The encoding that a run of format 1 or 2 guessed for its table, which it must keep when it resumes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from macml.runner.records import file_names
from macml.runner.records.run_folder import log_path

_GUESSES = {
    1: re.compile(rb" is not UTF-8, so it is read as (\S+)\. Set data\.encoding if that is wrong\."),
    2: re.compile(rb"Reading text that is not UTF-8 as (\w+), which Excel"),
}


def with_former_encoding(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the config with `data.encoding` set to what a run of format 1 or 2 guessed for its table.

    They stored the guess nowhere but in a line: format 1 in its first log, and format 2 among its events.
    """
    data = config["data"]
    format = data.get("format", 1)
    if (
        data.get("encoding", "") is not None
        or not data["_target_"].startswith("macml.")
        or format not in _GUESSES
    ):
        return config
    if format == 2 and not Path(data.get("path", "")).is_file():  # In a folder, each file had its own.
        return config
    log = log_path(folder, 1) if format == 1 else folder / file_names.EVENTS
    guess = _GUESSES[format].search(log.read_bytes()) if log.is_file() else None
    return config | {"data": data | {"encoding": guess[1].decode()}} if guess else config
