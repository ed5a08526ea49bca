"""What callbacks have learnt, such as EarlyStopping's patience or ModelCheckpoint's best, as plain values."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks.keras_compat import settle_direction
from macml.runner.records.files import replacing

_SCALARS = (type(None), bool, int, float, str)
_SET_BY_KERAS = ("params", "validation_data", "keys")


class CallbackState:
    """Saves and restores the attributes of callbacks.

    It is made after `on_train_begin`, and keeps only what has changed since, so that settings come from the
    config.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Remember each callback's attributes as they are now, to tell later which have changed."""
        self._callbacks = callbacks
        self._at_first = [dict(vars(callback)) for callback in callbacks]

    def capture(self, arrays: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """Return each callback's changed attributes as JSON values, whose arrays are put into `arrays` and named."""
        return [
            {
                "class": type(callback).__name__,
                "state": {
                    name: _pack(value, arrays)
                    for name, value in vars(callback).items()
                    if name not in _SET_BY_KERAS
                    and _is_plain(value)
                    and not _is_same(value, at_first.get(name, ...))
                },
            }
            for callback, at_first in zip(self._callbacks, self._at_first, strict=True)
        ]

    def restore(self, records: list[dict[str, Any]], arrays: dict[str, np.ndarray]) -> None:
        """Set each callback's attributes from what `capture` returned, where its class is the same."""
        for callback, record in zip(self._callbacks, records, strict=False):
            if type(callback).__name__ == record["class"]:
                settle_direction(callback)
                vars(callback).update(
                    {name: _unpack(value, arrays) for name, value in record["state"].items()}
                )


def continue_csv_logs(callbacks: Sequence[keras.callbacks.Callback], epoch: int) -> None:
    """Trim each CSVLogger's file to the epochs before this one, and make it append.

    Left alone, it would start its file anew.
    """
    for logger in callbacks:
        if (
            isinstance(logger, keras.callbacks.CSVLogger)
            and not logger.append
            and Path(logger.filename).is_file()
        ):
            path = Path(logger.filename)
            with path.open(newline="") as file:
                rows = list(csv.reader(file, delimiter=logger.sep))
            with replacing(path) as scratch, scratch.open("w", newline="") as file:
                kept = (row for row in rows if row and not (row[0].isdecimal() and int(row[0]) >= epoch))
                csv.writer(file, delimiter=logger.sep).writerows(kept)
            logger.append = True


def _is_same(value: Any, before: Any) -> bool:
    """Return whether a value is a scalar that still has the type and value that it had before."""
    return isinstance(value, _SCALARS) and type(value) is type(before) and value == before


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Return whether a value can be stored: a scalar, a numeric array, or shallow lists and dicts of those."""
    if type(value) in (list, dict) and depth < 4:
        keys_fit = isinstance(value, list) or all(isinstance(key, str) for key in value)
        items = value.values() if isinstance(value, dict) else value
        return keys_fit and all(_is_plain(item, depth + 1) for item in items)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biuf"
    return type(value) in _SCALARS


def _pack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert a plain value to JSON, moving each array into `arrays` and leaving its name."""
    if isinstance(value, (np.ndarray, np.generic)):
        name = f"callbacks/{len(arrays)}"
        arrays[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, dict):
        return {"dict": {key: _pack(item, arrays) for key, item in value.items()}}
    if isinstance(value, list):
        return [_pack(item, arrays) for item in value]
    return value


def _unpack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Rebuild the value that `_pack` converted, with its arrays taken from `arrays`."""
    if isinstance(value, list):
        return [_unpack(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "scalar" in value:
        return arrays[value["scalar"]][()]
    if "array" in value:
        return arrays[value["array"]]
    return {key: _unpack(item, arrays) for key, item in value["dict"].items()}
