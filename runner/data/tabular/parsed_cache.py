"""Keeps parsed tables, so that a restart or a sweep's next trial does not parse the file again.

A table is stored as an Arrow file, under a hash of its file's size and times, the settings and the code that
reads tables. The cache must never change a result: whatever cannot be loaded is parsed again, and a failure
to store is ignored.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from macml.runner import codec
from macml.runner.codec.text_cells import TEXT
from macml.runner.records import file_names
from macml.runner.records.files import cache_home, replacing

SMALLEST_BYTES = 1 << 18
MOST_TABLES = 8
Parsed = tuple[pd.DataFrame, dict[str, Any]]
"""Columns of numbers or text, and plain values about them."""


def cached(path: Path, settings: Any, parse: Callable[[], Parsed]) -> Parsed:
    """Return what `parse` returns, from the cache unless the file, the settings or the code that reads tables
    has changed.
    """
    if not path.is_file() or path.stat().st_size < SMALLEST_BYTES:
        return parse()
    # Unlike the time of writing, the time of change cannot be set back by a copy.
    code = sorted(file for module in (__file__, codec.__file__) for file in Path(module).parent.glob("*.py"))
    files = [(file, file.stat()) for file in (path.absolute(), *code)]
    stamps = [(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for file, status in files]
    key = hashlib.sha256(json.dumps([stamps, settings], default=str).encode()).hexdigest()
    stored = cache_home() / file_names.PARSED_TABLES / f"{key[:32]}.arrow"
    with contextlib.suppress(OSError, ValueError, KeyError, pa.ArrowException):
        return _load(stored)
    parsed = parse()
    with contextlib.suppress(OSError):  # A full disk costs the next attempt time, and nothing else.
        _store(stored, *parsed)
    return parsed


def _load(stored: Path) -> Parsed:
    """Read a parsed table and its facts from the cache, and mark it as recently used."""
    table = pa.ipc.open_file(pa.memory_map(str(stored))).read_all()
    columns = {
        name: pd.array(column, TEXT) if column.type == pa.string() else column.to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    rows = columns.pop("")
    stored.touch()
    return pd.DataFrame(columns, index=rows, copy=False), json.loads(table.schema.metadata[b"facts"])


def _store(stored: Path, frame: pd.DataFrame, facts: dict[str, Any]) -> None:
    """Write a parsed table and its facts to the cache, and delete all but the most recently used tables."""
    columns = {name: pa.array(column) for name, column in frame.items()} | {"": frame.index.to_numpy()}
    table = pa.table(columns, metadata={"facts": json.dumps(facts)})
    stored.parent.mkdir(parents=True, exist_ok=True)
    with replacing(stored) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
        writer.write_table(table)
    for old in sorted(stored.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-MOST_TABLES]:
        old.unlink(missing_ok=True)
