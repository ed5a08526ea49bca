"""Runs one stored trial, in the driver or in a launcher's own process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from macml.callbacks import events as e
from macml.runner import launch
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home
from macml.runner.records.sweep_folder import stop_marker
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.process import Workers

_LOOK_SECONDS = 0.2
_POOL_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def run_trial(
    folder: Path,
    interrupts: Interrupts,
    *,
    workers: Workers | None = None,
    readers: Sequence[e.Report] = (),
    pause_at: int | None = None,
    takes_turns: bool = False,
    in_a_pool: bool = False,
    later: Callable[[Callable[[], object]], object] | None = None,
) -> None:
    """Start the trial in a folder, or go on with it. The driver learns how it ended from that folder."""
    try:
        job = launch.stored_job(folder)
        # Keras's own progress bars would tear ours. All of a script's output is in its log as well.
        shown = [] if job.kind.owns_its_process and sys.stdout.isatty() else [_pass_on_output]
        view = launch.View(sentences=False, summary=False, readers=[*shown, *readers])
        with _turn_in(job.directory, interrupts) if takes_turns else contextlib.nullcontext():
            if interrupts.signal is None:
                launch.run(
                    job,
                    folder,
                    resume=True,
                    view=view,
                    workers=_workers_of_this_process() if in_a_pool and job.may_share_a_worker else workers,
                    interrupts=interrupts,
                    pause_at=pause_at,
                    later=later,
                )
    except BadInput as error:
        print(error, file=sys.stderr)


@functools.cache
def _workers_of_this_process() -> Workers:
    """Return the workers that all trials in one process of a pool share."""
    return Workers()


@contextlib.contextmanager
def _turn_in(directory: str, interrupts: Interrupts) -> Iterator[None]:
    """Hold the project's directory for the block, after waiting until no other trial on this machine works there."""
    lock = filelock.FileLock(cache_home() / "turns" / hashlib.sha256(os.fsencode(directory)).hexdigest()[:16])
    while interrupts.signal is None and not lock.is_locked:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=_LOOK_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _pass_on_output(event: e.Event) -> None:
    """Print what a trial has printed."""
    if isinstance(event, e.Printed):
        with contextlib.suppress(OSError):
            print(event.text, end="", file=getattr(sys, event.stream), flush=True)


@contextlib.contextmanager
def interrupted_when(condition: Callable[[], bool]) -> Iterator[Interrupts]:
    """Yield interrupts that also fire once `condition` holds, for a trial that the driver's signals do not reach."""
    interrupts = Interrupts()
    done = threading.Event()

    def look() -> None:
        while not done.wait(_LOOK_SECONDS):
            if condition():
                interrupts.signal = interrupts.signal or signal.SIGTERM

    threading.Thread(target=look, name="stop", daemon=True).start()
    try:
        with interrupts:
            yield interrupts
    finally:
        done.set()


def share_threads(threads: int | None) -> None:
    """Lift a pool's limit of one thread, which the worker would inherit, and give TensorFlow `threads`."""
    for name in _POOL_LIMITS:
        os.environ.pop(name, None)
    if threads is not None:
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)


@dataclass(frozen=True)
class Task:
    """Hydra's task function. The job was stored when the grid was checked, so the config is not needed."""

    sweep_folder: str
    threads: int | None
    pause_at: int | None = None
    takes_turns: bool = False

    def __call__(self, config: DictConfig) -> None:
        """Run the trial in the folder that Hydra has chosen, unless the sweep has stopped."""
        marker = stop_marker(Path(self.sweep_folder))
        parent = os.getppid()
        if marker.exists():
            return
        share_threads(self.threads)
        # Between trials, Ctrl-C would break the pool, which then kills those that are still saving.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with interrupted_when(lambda: marker.exists() or os.getppid() != parent) as interrupts:
            run_trial(
                Path(HydraConfig.get().runtime.output_dir),
                interrupts,
                pause_at=self.pause_at,
                takes_turns=self.takes_turns,
                in_a_pool=True,
            )
        if os.getppid() != parent:
            os._exit(1)  # The driver was killed, and nobody else would end this process.
