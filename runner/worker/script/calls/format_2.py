"""Takes up a script's checkpoint of format 2, which has no witnesses and no digests of its batches."""

from __future__ import annotations

from typing import Any

from macml.runner.worker.script.calls.identity import ANY_DATA


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A fit call was known by a guess at its code. Now only the logs of its first step can prove it."""
    if record["format"] != 2 or "turn" in record:
        return record
    return record | {"identity": record["identity"] | {"call": ANY_DATA}}
