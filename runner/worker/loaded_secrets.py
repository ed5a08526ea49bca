"""Tells the supervisor of secrets that the user's code has loaded itself, as from a `.env` file.

The supervisor hides secrets in all that it stores or sends to MLflow, but by itself it knows only those of its own
environment and command line. So the worker looks through its environment and through the variables of the user's
modules, just before each event that may quote one of them.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from macml.callbacks import events as e
from macml.runner.records.secrets import find_secrets, is_secret_name
from macml.runner.worker.link import Link, overhear
from macml.runner.worker.users_modules import is_users_module, list_users_modules

_BEFORE_THESE_EVENTS = (e.FitStarted, e.FaultSeen, e.ErrorRaised, e.JobEnded)
_MOST_KEYS = 200
_DEEPEST_NESTING = 3
# A variable named `token` or `key` mostly holds an ordinary word, and hiding that would spoil the logs.
_ORDINARY_TEXT = re.compile(r".{0,7}|.*\s.*|[A-Za-z][a-z]*(\dd)?([_./-]([a-z]+|\d{1,3}))*", re.DOTALL)


def report_loaded_secrets(link: Link) -> None:
    """From now on, send the secrets that have been loaded ahead of any event that may quote them."""
    known = set(find_secrets(_read_environment()))

    def send_new_secrets(event: e.Event) -> None:
        """Before an event that may quote a secret, send the supervisor the secrets that it does not know yet."""
        if isinstance(event, _BEFORE_THESE_EVENTS) and (new := list_secrets() - known):
            known.update(new)
            link.send(e.SecretsFound(tuple(sorted(new))))

    overhear(link, send_new_secrets)


def list_secrets() -> set[tuple[str, str]]:
    """Return the secrets in the environment, in the user's modules and in the frames of the error being handled."""
    namespaces = [vars(module) for module in list_users_modules()]
    for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
        if is_users_module(sys.modules.get(frame.f_globals.get("__name__", ""))):
            namespaces += [frame.f_globals, frame.f_locals]
    found = set(find_secrets(_read_environment()))
    for namespace in namespaces:
        found.update(("", secret) for secret in _find_in_variables(namespace, _DEEPEST_NESTING))
    return found


def _read_environment() -> dict[str, str]:
    """Return the environment variables, without `PWD` and `OLDPWD`, whose names only look like a password's."""
    return {name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")}


def _find_in_variables(variables: Mapping[Any, Any], depth: int) -> Iterator[str]:
    """Yield the strings that have a secret's name, among variables and in the small dicts and objects they hold."""
    for name, value in list(variables.items()):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        if type(value) is str:
            if is_secret_name(name) and not _ORDINARY_TEXT.fullmatch(value):
                yield value
        elif depth and (inner := _read_settings(value)) and len(inner) <= _MOST_KEYS:
            yield from _find_in_variables(inner, depth - 1)


def _read_settings(value: Any) -> Mapping[Any, Any]:
    """Return the entries of a dict, or the attributes of a namespace or of a class or object of the user's."""
    if issubclass(type(value), dict):
        return value
    kind = value if issubclass(type(value), type) else type(value)
    is_a_namespace = kind.__name__ in ("Namespace", "SimpleNamespace")
    with contextlib.suppress(
        Exception
    ):  # The user's object may answer anything, and must not end the run by that.
        if is_a_namespace or is_users_module(sys.modules.get(kind.__module__)):
            return dict(vars(value))
    return {}
