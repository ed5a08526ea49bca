"""Keeps passwords and tokens out of MLflow and the report."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"passw(or)?d|secret|credential|(api|access|private)[_-]?key|(^|[._-])(token|auth|pwd)$", re.IGNORECASE
)
_LOGIN_IN_URI = re.compile(r"(?<=://)[^/\s'\"]+@")
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|key|secret|password|signature|sig)=)[^&\s'\"]+", re.IGNORECASE
)
_SHORTEST_SECRET = 6


def without_login(uri: str) -> str:
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", _LOGIN_IN_URI.sub("", uri))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class Secrets:
    """The values that the config or the environment holds under a secret's name."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "PWD"}
        named = {**environment, **flatten(config)}
        values = {
            value for name, value in named.items() if _SECRET_NAME.search(name) and isinstance(value, str)
        }
        self._values = sorted(
            (value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True
        )

    @classmethod
    def of_overrides(cls, overrides: Iterable[str]) -> Secrets:
        return cls({key: value.strip("'\"") for key, _, value in (item.partition("=") for item in overrides)})

    def hide(self, value: Any, name: str = "") -> Any:
        """A text or a whole config, without its secrets."""
        if isinstance(value, Mapping):
            return {key: self.hide(item, str(key)) for key, item in value.items()}
        if _SECRET_NAME.search(name) and value is not None and not isinstance(value, bool):
            return HIDDEN
        if isinstance(value, (list, tuple)):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in self._values:
            value = value.replace(secret, HIDDEN)
        return without_login(value)
