"""A worker's life: import TensorFlow, take an assignment, apply its plan, run its job, say how it ended."""

from __future__ import annotations

import atexit
import contextlib
import enum
import faulthandler
import importlib
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from os import _exit
from typing import TextIO

from macml.callbacks.events import JobEnded
from macml.runner.records.notices import send_notices_to
from macml.runner.records.protocol import Activity, Assignment, Early
from macml.runner.worker.errors import describe
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.link import Link, Pause, PipeLink, Stop
from macml.runner.worker.loaded_secrets import report_loaded_secrets
from macml.runner.worker.remedies.plugin_block import block_plugins
from macml.runner.worker.remedies.tuning.quick_import import import_ahead, import_keras
from macml.runner.worker.reuse import Reuse

_OPEN_FILES = 10_240  # The most that every macOS grants. It starts a process with 256.


class Ending(enum.Enum):
    """How the worker's process goes on after an attempt."""

    BY_THE_JOB = enum.auto()
    BY_US = enum.auto()
    STAYS = enum.auto()
    """The process waits for another job."""


def main() -> None:
    """Run a worker: set up its signals and its link, run attempts for as long as it can be reused, and exit."""
    early, orders, events, stderr, pulse, tracebacks = map(int, sys.argv[1:])
    for descriptor in (orders, events, stderr, pulse, tracebacks):
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, file=tracebacks)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGUSR2})
    _allow_more_open_files()
    link = PipeLink(orders, events, pulse)

    def take_assignment() -> Assignment:
        """Import ahead while there is time, separate the user's stderr from the log, and wait for the first
        assignment.
        """
        if Early.IMPORT_KERAS in Early(early):
            import_ahead(until=lambda: link.is_assigned)
        _split_stderr(os.fdopen(stderr, "w", buffering=1, encoding="utf-8", errors="backslashreplace"))
        return link.assignment()

    reuse = Reuse()
    ending = attempt(link, Early(early), take_assignment, reuse)
    while ending is Ending.STAYS:
        ending = attempt(link, Early(early), link.assignment, reuse)
    if ending is Ending.BY_US:
        sys.stderr.flush()
        _exit(0)  # The supervisor knows all; TensorFlow's teardown would only delay the next attempt.
    if Early.IMPORT_KERAS not in Early(early):
        # Python's own first steps at exit, which have no time limit. TensorFlow's teardown, which follows, has.
        link.pulse.beat(Activity.JOINING)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        link.pulse.beat(Activity.USER_CODE)


def _allow_more_open_files() -> None:
    """Raise the soft limit on open files towards 10,240, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def attempt(
    link: Link, early: Early, take_assignment: Callable[[], Assignment], reuse: Reuse | None = None
) -> Ending:
    """Import TensorFlow, take an assignment, run its job under a guard, and report how it ended."""
    guard = None
    try:
        is_fresh = reuse is None or not reuse.has_served
        if is_fresh and Early.LOAD_PLUGIN not in early:
            block_plugins()
        if is_fresh and Early.IMPORT_KERAS in early:
            import_keras()
        assignment = take_assignment()
        guard = Guard(link, assignment)
        send_notices_to(link.send)
        if not assignment.job.may_share_a_worker:  # Such a job runs no code of the user's.
            report_loaded_secrets(link)
        if Early.IMPORT_KERAS in early:
            from macml.runner.worker.backends.tensorflow.backend import TensorFlowBackend

            TensorFlowBackend(guard).configure_keras()
        link.pulse.beat(Activity.USER_CODE)
        os.chdir(assignment.job.directory)
        sys.path.insert(0, assignment.job.directory)
        entry = importlib.import_module(f"macml.runner.worker.entries.{assignment.job.entry}")
        entry.run(assignment.job.arguments, guard)
        guard.verify()
    except Stop as stop:
        return _report_end(link, JobEnded(finished=False, paused=isinstance(stop, Pause)), guard, reuse)
    except BaseException as error:
        raised = describe(error, importing=guard is None, model=guard and guard.model)
        if guard is not None and raised.origin == "python":  # Wrong numbers may be what it has tripped over.
            with contextlib.suppress(Exception):
                guard.verify()
        link.send(raised)
        return Ending.BY_THE_JOB if raised.origin == "python" else Ending.BY_US
    return _report_end(link, JobEnded(finished=True), guard, reuse)


def _report_end(link: Link, ended: JobEnded, guard: Guard | None, reuse: Reuse | None) -> Ending:
    """Tell the supervisor that the job has ended, and return whether this worker exits or stays for another."""
    if guard and reuse and (ended.finished or ended.paused) and reuse.is_safe_after(guard):
        guard.close()
        link.send(replace(ended, stays=True))
        return Ending.STAYS
    link.send(ended)
    return Ending.BY_THE_JOB if ended.finished else Ending.BY_US


def _split_stderr(users: TextIO) -> None:
    """Point `sys.stderr` at the user's terminal, while the libraries' own logs stay in the attempt's log."""
    if "tensorflow" in sys.modules:  # A script's are its own, as under `python`.
        absl = importlib.import_module("absl.logging").get_absl_logger()
        absl.propagate = sys.modules["tensorflow"].get_logger().propagate = False
        absl.addHandler(logging.StreamHandler(sys.stderr))
    sys.stderr = users
