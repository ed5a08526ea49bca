"""Which process an MLflow run belongs to, so that one whose owner has died is not left RUNNING."""

from __future__ import annotations

import functools
import json
import os
import socket
import time

import psutil

from macml.callbacks.measuring.system import reading
from macml.runner import machine

SUPERVISOR_TAG = "macml.supervisor"
SCRIPT_TAG = "macml.script_of"


@functools.cache
def this_process() -> str:
    """Return a tag value that identifies this process: its machine, pid and start time.

    It is cached, since a start time changes when the clock is set.
    """
    created = reading(lambda: psutil.Process().create_time()) or time.time()
    return f"{machine.identity()} {os.getpid()} {created:.0f}"


def for_own_runs() -> dict[str, str]:
    """Return the environment variable by which MLflow tags the runs that a script starts itself, unless it is
    set already.
    """
    name = "MLFLOW_RUN_CONTEXT"
    return {} if name in os.environ else {name: json.dumps({SCRIPT_TAG: this_process()})}


def is_gone(owner: str | None, store_is_local: bool) -> bool:
    """Return whether the process that a tag names has ended.

    It is False for one on another machine, of which nothing can be known.
    """
    host, _, rest = (owner or "").partition(" ")
    # Earlier releases stored the host's name, which on a server may be another machine's too.
    if host != machine.identity() and not (store_is_local and host == socket.gethostname()):
        return False
    pid, created = map(int, rest.split())
    try:
        process = psutil.Process(pid)
        # The clock may have been set since, so the start time only has to be near.
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - created) > 60
    except psutil.NoSuchProcess:
        return True
