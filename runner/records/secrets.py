"""Finds passwords and tokens where they enter, and hides them wherever text leaves."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from macml.callbacks.events import Event, Fault
from macml.runner.records.job import Job

HIDDEN = "[hidden]"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential|authorization|(api|access|private)_?(key|token)(?!i)"
)
_SECRET_AS_LAST_WORD = ("token", "key", "auth", "pwd", "cookie")
# Models have tokens and keys of their own, as in `pad_token` and `label_key`.
_OF_A_MODEL = re.compile(
    r"(^|_)((pad|eos|bos|unk|oov|cls|sep|mask|start|end|max|per)_token"
    r"|(label|target|image|text|input|output|feature|column|sort|group|id|metric|primary|cache)_key)$"
)
_NAMED_VALUE = re.compile(r"([-+]*[\w.-]+(?:=|: ))(.+)", re.DOTALL)
_LOGIN_IN_URI = re.compile(r"(?<=://)([^/\s'\"]+)@")
# What a table is sorted by, as in the `orderByKey` of MLflow's links, is no secret.
_SECRET_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:token|(?<!by)key|secret|password|signature|sig)=)([^&\s'\"]+)", re.IGNORECASE
)
_LITERAL_IN_CODE = re.compile(r"""(\w+)['"\]]*\s*(?::\s*\w+\s*)?[=:,]\s*[rb]?(?=['"][^'"\n]{6,}['"])""")
_SHORTEST_SECRET = 6
"""A shorter one is hidden only beside its name, since it would match ordinary words and numbers."""
_FREE_TEXT = ("text", "message", "traceback", "cause", "evidence", "reason", "not_checked", "name")

Told = TypeVar("Told", Event, Fault)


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


def _is_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    if _ALWAYS_SECRET.search(words):
        return True
    return words.rpartition("_")[2] in _SECRET_AS_LAST_WORD and not _OF_A_MODEL.search(words)


def _follows_a_secret_flag(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each item of a command line, with the flag before it if that names a secret, as `--password` does."""
    for before, item in itertools.pairwise(["", *items]):
        is_flag = isinstance(before, str) and before.startswith("-") and "=" not in before
        yield before if is_flag and _is_secret(before) and not str(item).startswith("--") else "", item


def _found(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each secret, after the text that leads up to it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _found(item, name if _is_secret(name) else f"{key}=")
    elif isinstance(value, (list, tuple)):
        for flag, item in _follows_a_secret_flag(value):
            yield from _found(item, f"{flag} " if flag else name)
    elif isinstance(value, str) and _is_secret(name):
        # A sweep lists several, and a header says `Bearer` first.
        bare = value.strip("'\"")
        parts = (value, bare, *bare.split(","), re.sub(r"^(Bearer|Basic|Token) ", "", bare))
        yield from ((name, part) for part in parts if part)
    elif isinstance(value, str):
        yield from (("", login.split(":", 1)[1]) for login in _LOGIN_IN_URI.findall(value) if ":" in login)
        yield from _SECRET_IN_QUERY.findall(value)
        if named := _NAMED_VALUE.fullmatch(value[:10_000]):
            yield from _found(named[2], named[1]) if len(value) < 1000 or _is_secret(named[1]) else ()


class Secrets:
    """Those of a config, of this process's command line and of its environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "PWD"}
        swaps: dict[str, str] = {}
        for lead, secret in _found([config, environment, sys.argv[1:]]):
            if len(secret) >= _SHORTEST_SECRET:
                spellings = (secret, json.dumps(secret)[1:-1], quote(secret, "", errors="replace"))
                swaps |= dict.fromkeys((*spellings, unquote(secret)), HIDDEN)
            elif lead:
                swaps[lead + secret] = lead + HIDDEN
        self._swaps = sorted(swaps.items(), key=lambda swap: len(swap[0]), reverse=True)

    @classmethod
    def of_job(cls, job: Job) -> Secrets:
        return cls({"arguments": job.arguments, "store": job.settings.mlflow.tracking_uri})

    @classmethod
    def of_overrides(cls, overrides: Iterable[str]) -> Secrets:
        return cls({"overrides": list(overrides)})

    def hide(self, value: Any, name: str = "") -> Any:
        """A text or a whole config, without its secrets."""
        if isinstance(value, Mapping):
            return {
                key: self.hide(item, name if _is_secret(name) else str(key)) for key, item in value.items()
            }
        if name and _is_secret(name) and value is not None and not isinstance(value, bool):
            return HIDDEN
        if isinstance(value, (list, tuple)):
            return [self.hide(item, flag) for flag, item in _follows_a_secret_flag(value)]
        if not isinstance(value, str):
            return value
        for secret, stand_in in self._swaps:
            value = value.replace(secret, stand_in)
        return without_login(value)

    def are_in_code(self, source: str) -> bool:
        """Whether it holds a known secret, or gives a string to a name like `API_KEY`. Attention has a `key` too."""
        names = _LITERAL_IN_CODE.findall(source)
        return self.hide(source) != source or any(_is_secret(name) and name != "key" for name in names)

    def hide_in(self, told: Told) -> Told:
        changes: dict[str, Any] = {
            name: self.hide_in(value) if isinstance(value, Fault) else self.hide(value)
            for name, value in vars(told).items()
            if isinstance(value, Fault) or name in _FREE_TEXT
        }
        return dataclasses.replace(told, **changes) if changes else told
