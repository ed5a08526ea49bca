"""Worker processes and their pipes. Each imports TensorFlow at once, and then waits for its assignment."""

from __future__ import annotations

import contextlib
import os
import platform
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from macml.callbacks.events import Event, decode
from macml.callbacks.measuring.system import reading
from macml.runner.policy.plan import Plan
from macml.runner.reaper import Reaper
from macml.runner.records.protocol import Activity, Assignment, Early, Pulse

# A fresh interpreter for each attempt: a forked child cannot use Metal. The working directory leaves the
# path, so that a user's `random.py` cannot shadow what TensorFlow imports.
_START = "import sys; sys.path[:] = filter(None, sys.path); from macml.runner.worker.main import main; main()"

_PIPE_CAPACITY = 1 << 20


@dataclass(frozen=True)
class EarlyPlan:
    """The part of a plan that must hold before TensorFlow is imported."""

    load_plugin: bool
    fusion_off: bool
    import_keras: bool = True
    relax_gpu_timeout: bool = False

    @classmethod
    def of(cls, plan: Plan, for_a_script: bool = False) -> EarlyPlan:
        """Pick out the part of a plan that a worker needs as it starts."""
        return cls(
            plan.tensorflow_has_the_gpu,
            plan.has("fusion_off"),
            import_keras=not for_a_script,
            relax_gpu_timeout=plan.has("relax_gpu_timeout"),
        )

    @property
    def flags(self) -> Early:
        """What the worker is told on its command line."""
        return Early(self.load_plugin * Early.LOAD_PLUGIN + self.import_keras * Early.IMPORT_KERAS)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the worker's environment: the inherited one, with our defaults and what the plan forces."""
        # oneDNN doubles the speed of convolutions, and TensorFlow leaves it off on many x86 chips.
        defaults = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}
        forced = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        if self.import_keras:
            forced["KERAS_BACKEND"] = "tensorflow"
        if not self.load_plugin:  # Keras's other back ends find a GPU by themselves.
            forced |= {"JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
        if self.fusion_off:
            forced["TURN_OFF_REMAPPER"] = "1"
        if self.relax_gpu_timeout:
            forced["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] = "1"
        return {**defaults, **inherited, **forced}


@dataclass(frozen=True)
class Output:
    """What a worker has sent since it was last read."""

    events: list[Event]
    native: bytes
    """File descriptor 2: TensorFlow, the plugin and the system."""
    stdout: bytes
    stderr: bytes
    """Python's `sys.stderr`: the user's."""


class WorkerProcess:
    """One worker, with the pipes and the shared memory that lead to it."""

    def __init__(self, early: EarlyPlan, environment: Mapping[str, str], shared_stdout: int | None) -> None:
        """Start a worker. Its standard output is the descriptor `shared_stdout`, or else a pipe to us."""
        self.early = early
        self._pulse_file = pulse_file = tempfile.TemporaryFile()  # noqa: SIM115
        pulse_file.truncate(Pulse.SIZE)
        self.pulse = Pulse(pulse_file.fileno())
        self._tracebacks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        orders, self._orders = os.pipe()
        self._readers, (events, native, stdout, stderr) = zip(*(os.pipe() for _ in range(4)), strict=True)
        passed = (orders, events, stderr, pulse_file.fileno(), self._tracebacks.fileno())
        self._process = _spawn(
            [sys.executable, "-c", _START, str(int(early.flags)), *map(str, passed)],
            env=early.environment(environment),
            stdout=stdout if shared_stdout is None else shared_stdout,
            stderr=native,
            pass_fds=passed,
        )
        for descriptor in (orders, events, native, stdout, stderr):
            os.close(descriptor)
        self.pid = self._process.pid
        self.stats = reading(lambda: psutil.Process(self.pid))
        self._open = set(self._readers)
        self._torn_event = b""
        self._children: list[psutil.Process] = []
        self._reaper = Reaper(self.pid)

    @property
    def return_code(self) -> int | None:
        """The worker's exit status, or None while it runs."""
        return self._process.poll()

    def tell(self, line: str) -> None:
        """Send the worker one line, if it still listens."""
        data = line.encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._orders, data) :]

    def read(self, timeout: float) -> Output:
        """Wait up to `timeout` for output, and return it. Events are read first, so the lines before them come too."""
        select.select(list(self._open), [], [], timeout if self._open else min(timeout, 0.01))
        events, native, stdout, stderr = map(self._take, self._readers)
        *lines, self._torn_event = (self._torn_event + events).split(b"\n")
        return Output(list(filter(None, map(decode, lines))), native, stdout, stderr)

    def _take(self, descriptor: int) -> bytes:
        """Return what is waiting in one pipe, without blocking."""
        if descriptor not in self._open or not select.select([descriptor], [], [], 0)[0]:
            return b""
        data = os.read(descriptor, _PIPE_CAPACITY)
        if not data:
            self._open.discard(descriptor)
        return data

    def tracebacks(self) -> str:
        """Return where each Python thread of the worker is. faulthandler answers even while the GIL is held."""
        self._tracebacks.truncate(0)
        self._process.send_signal(signal.SIGUSR2)
        text = b""
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            time.sleep(0.05)
            text, before = os.pread(self._tracebacks.fileno(), _PIPE_CAPACITY, 0), text
            if text and text == before:
                break
        return text.decode(errors="replace")

    def note_children(self) -> None:
        """Remember the worker's descendants, since nothing says whose they were once it has died."""
        self._children = reading(lambda: psutil.Process(self.pid).children(recursive=True)) or self._children

    def kill(self) -> None:
        """End the worker and whatever it started, and reap it."""
        if self._process.poll() is None:
            self.note_children()
        for child in self._children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Kill the worker if it still runs, and release its pipes and files."""
        if self._process.poll() is None:  # What a script that has ended leaves running is its own affair.
            self.kill()
        self._reaper.dismiss()
        for descriptor in (self._orders, *self._readers):
            os.close(descriptor)
        self._pulse_file.close()
        self._tracebacks.close()


def _spawn(command: list[str], **options: object) -> subprocess.Popen[bytes]:
    """Start a process with Ctrl-C and the traceback signal blocked."""
    # A signal mask survives exec, so the worker is safe from these until it has set its own handlers.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR2})
    try:
        return subprocess.Popen(command, **options)  # type: ignore[call-overload]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# A standby takes about 400 MB. macOS counts only free and inactive pages as available, which are always few.
_SPARE_MEMORY_BYTES = 1500 << 20


class Workers:
    """Hands out workers, and keeps one on standby so that a restart need not wait for TensorFlow's import."""

    def __init__(
        self,
        *,
        for_a_script: bool = False,
        shared_stdout: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start no worker yet. A script's workers write to `shared_stdout`, if given, which may be a terminal."""
        # Taken now, before importing MLflow adds switches that are not meant for the user's own calls to it.
        self._environment = {**os.environ, **(environment or {})}
        self._shared_stdout = shared_stdout
        self._for_a_script = for_a_script
        self._standby: WorkerProcess | None = None
        self._used: tuple[WorkerProcess, object] | None = None

    def give_back(self, worker: WorkerProcess, served: Assignment) -> None:
        """Keep a worker that has finished, to serve the next job if that has the same plan and threads."""
        self._used = worker, _setup_of(served)

    def take(self, assignment: Assignment) -> WorkerProcess:
        """Return a worker for the assignment: the one that was given back, the standby, or else a new one."""
        plan = assignment.plan
        used = self._used
        self._used = None
        if used is not None:
            if used[1] == _setup_of(assignment) and used[0].return_code is None:
                used[0].pulse.beat(Activity.USER_CODE, 0)
                return used[0]
            used[0].close()
        standby = self._standby
        self._standby = None
        if standby is not None:
            if standby.early == EarlyPlan.of(plan, self._for_a_script) and standby.return_code is None:
                return standby
            standby.close()
        return self._start(plan)

    def prepare(self, plan: Plan) -> None:
        """Start a standby worker for the plan, if there is none and memory allows."""
        if self._standby is not None and self._standby.early != EarlyPlan.of(plan, self._for_a_script):
            self._standby.close()
            self._standby = None
        memory = reading(psutil.virtual_memory)
        if self._standby is None and memory is not None and memory.available > _SPARE_MEMORY_BYTES:
            self._standby = self._start(plan)

    def _start(self, plan: Plan) -> WorkerProcess:
        """Start a new worker for the plan."""
        return WorkerProcess(EarlyPlan.of(plan, self._for_a_script), self._environment, self._shared_stdout)

    def close(self) -> None:
        """End the workers that are waiting."""
        for worker in filter(None, [self._standby, self._used and self._used[0]]):
            worker.close()
        self._standby = self._used = None


def _setup_of(assignment: Assignment) -> object:
    """Return the parts of an assignment that cannot change in a process once TensorFlow has run in it."""
    return assignment.plan, assignment.threads, assignment.job.directory
