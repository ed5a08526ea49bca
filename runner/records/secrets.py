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
    r"|(^|(db|sql|pg|redis|mongo|smtp|mail|ftp|ssh|proxy|user|admin|auth|login)_)pass$"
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
# Tokens that their issuers mark: Hugging Face, OpenAI, GitHub, GitLab, AWS and Slack.
_ISSUED_TOKEN = re.compile(
    r"\b(?:(?:hf_|gh[pousr]_|AKIA)(?=\w*[A-Z])[A-Za-z0-9]{14,}|(?:sk|glpat|xox[abp])-(?=[\w-]*[A-Z])[\w-]{20,})\b"
)
_SHORTEST_SECRET = 6
"""A shorter one is hidden only beside its name, since it would match ordinary words and numbers."""
_FREE_TEXT = ("text", "message", "traceback", "cause", "evidence", "reason", "not_checked", "name")

Told = TypeVar("Told", Event, Fault)


def without_login(uri: str) -> str:
    """Remove the user name and password from each URI in a text, and hide the tokens in its query."""
    return _SECRET_IN_QUERY.sub(rf"\1{HIDDEN}", _LOGIN_IN_URI.sub("", uri))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_secret_name(name: str) -> bool:
    """Return whether a variable, key or flag of this name is likely to hold a password or a token."""
    words = "_".join(_WORD.findall(name)).lower()
    if _ALWAYS_SECRET.search(words):
        return True
    return words.rpartition("_")[2] in _SECRET_AS_LAST_WORD and not _OF_A_MODEL.search(words)


def _follows_a_secret_flag(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each item of a command line, paired with the flag before it if that names a secret as
    `--password` does, or else with "".
    """
    for before, item in itertools.pairwise(["", *items]):
        is_flag = isinstance(before, str) and before.startswith("-") and "=" not in before
        yield before if is_flag and is_secret_name(before) and not str(item).startswith("--") else "", item


def find_secrets(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each secret in a nest of plain values, as the text that leads up to it and the secret itself."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_secrets(item, name if is_secret_name(name) else f"{key}=")
    elif isinstance(value, (list, tuple)):
        for flag, item in _follows_a_secret_flag(value):
            yield from find_secrets(item, f"{flag} " if flag else name)
    elif isinstance(value, str) and is_secret_name(name):
        # A sweep lists several, and a header says `Bearer` first.
        bare = value.strip("'\"")
        parts = (value, bare, *bare.split(","), re.sub(r"^(Bearer|Basic|Token) ", "", bare))
        yield from ((name, part) for part in parts if part)
    elif isinstance(value, str):
        yield from (("", login.split(":", 1)[1]) for login in _LOGIN_IN_URI.findall(value) if ":" in login)
        yield from _SECRET_IN_QUERY.findall(value)
        if named := _NAMED_VALUE.fullmatch(value[:10_000]):
            yield from (
                find_secrets(named[2], named[1]) if len(value) < 1000 or is_secret_name(named[1]) else ()
            )


class Secrets:
    """Hides the secrets that are found in a config, in this process's command line and in its environment."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Collect every secret, in each spelling under which it might be printed."""
        environment = {name: value for name, value in os.environ.items() if name != "PWD"}
        self._swaps: list[tuple[str, str]] = []
        self._add(find_secrets([config, environment, sys.argv[1:]]))
        self.has_learned = False
        """Whether a worker has told of further secrets, which the user's code loaded itself."""

    def learn(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Hide these from now on too. They are pairs as `find_secrets` gives them."""
        self._add(secrets)
        self.has_learned = True

    def _add(self, secrets: Iterable[tuple[str, str]]) -> None:
        """Add each spelling of the secrets to the replacements that `hide` makes, the longest first."""
        swaps = dict(self._swaps)
        for lead, secret in secrets:
            if len(secret) >= _SHORTEST_SECRET:
                spellings = (secret, json.dumps(secret)[1:-1], quote(secret, "", errors="replace"))
                swaps |= dict.fromkeys((*spellings, unquote(secret)), HIDDEN)
            elif lead:
                swaps[lead + secret] = lead + HIDDEN
        self._swaps = sorted(swaps.items(), key=lambda swap: len(swap[0]), reverse=True)

    @classmethod
    def of_job(cls, job: Job) -> Secrets:
        """Collect the secrets of a job's arguments and of its tracking URI."""
        return cls({"arguments": job.arguments, "store": job.settings.mlflow.tracking_uri})

    @classmethod
    def of_overrides(cls, overrides: Iterable[str]) -> Secrets:
        """Collect the secrets in a list of `KEY=VALUE` overrides."""
        return cls({"overrides": list(overrides)})

    def hide(self, value: Any, name: str = "") -> Any:
        """Return a copy of a text or a whole config with each secret replaced by "[hidden]"."""
        if isinstance(value, Mapping):
            return {
                key: self.hide(item, name if is_secret_name(name) else str(key))
                for key, item in value.items()
            }
        if name and is_secret_name(name) and value is not None and not isinstance(value, bool):
            return HIDDEN
        if isinstance(value, (list, tuple)):
            return [self.hide(item, flag) for flag, item in _follows_a_secret_flag(value)]
        if not isinstance(value, str):
            return value
        for secret, stand_in in self._swaps:
            value = value.replace(secret, stand_in)
        return without_login(_ISSUED_TOKEN.sub(HIDDEN, value))

    def are_in_code(self, source: str) -> bool:
        """Return whether source code holds a known secret, or gives a string to a name like `API_KEY`.

        Attention has a `key` too, which does not count.
        """
        names = _LITERAL_IN_CODE.findall(source)
        return self.hide(source) != source or any(is_secret_name(name) and name != "key" for name in names)

    def hide_in(self, told: Told) -> Told:
        """Return an event or a fault with the secrets in its free text hidden."""
        changes: dict[str, Any] = {
            name: self.hide_in(value) if isinstance(value, Fault) else self.hide(value)
            for name, value in vars(told).items()
            if isinstance(value, Fault) or name in _FREE_TEXT
        }
        return dataclasses.replace(told, **changes) if changes else told
