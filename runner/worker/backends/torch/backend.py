"""PyTorch behind the guard's contract. It is set up once the job has imported Keras and that has chosen PyTorch."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from macml.callbacks import MemoryMonitor, StepTimeMonitor
from macml.callbacks.events import Fault, FitStarted, Notice
from macml.callbacks.patching import wrap
from macml.runner.policy.plan import Plan, name_of
from macml.runner.policy.remedies import REMEDIES
from macml.runner.worker.backends.torch.op_checks import TorchOpChecks
from macml.runner.worker.backends.torch.other_threads import OtherThreads
from macml.runner.worker.backends.torch.routines import Routines
from macml.runner.worker.backends.torch.watcher import OpWatcher
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.remedies import cpu_only
from macml.runner.worker.state import training_state
from macml.runner.worker.state.torch_variables import GlobalGenerators
from macml.runner.worker.state.training_state import Arrays


def torch_of(guard: Guard) -> TorchBackend:
    """Return the guard's back end, for code that runs only under PyTorch."""
    backend = guard.backend
    assert isinstance(backend, TorchBackend)
    return backend


class CpuEstimate:
    """The CPU as the rival in a race. Running the user's step there could change the run, so its time is worked out.

    It is the time that a watched step spent in Python, plus what the CPU took for each op when that was compared.
    Watching adds to the first, so the estimate leans towards staying on the GPU.
    """

    names = ["cpu"]  # noqa: RUF012
    failure: str | None = None

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def seconds_per_step(self, name: str) -> float:
        """Return the estimate of a step's time on the CPU."""
        return self._seconds

    def seconds_without_update(self) -> float:
        """Return infinity, since there is no other update to switch to."""
        return math.inf

    def close(self) -> None:
        """Do nothing, since no process was started."""


class TorchBackend:
    """Applies a plan to PyTorch, and shows each op on MPS to the checks. See `guard/backend.py`."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._ops = TorchOpChecks(guard)
        self._watcher = OpWatcher(guard, self._ops)
        other_threads = OtherThreads(lambda: guard.report_unseen_work("the job computes on another thread"))
        self._routines = Routines(self._watcher, other_threads)
        self._cpu_estimates: dict[int, float] = {}
        """The seconds of the latest model's training step on the CPU, by the rows of its batch."""
        guard.attach(self)
        self._choose_device()
        if guard.on_gpu and torch.backends.mps.is_available():
            GlobalGenerators.include_the_gpu = True
            self._apply_pins()
            if guard.settings.fallback.parity:
                self._start_watching(other_threads)
        guard.report_plan()

    @property
    def is_in_step(self) -> bool:
        """Whether a step is running."""
        return self._watcher.is_in_step

    @property
    def mended_faults(self) -> list[Fault]:
        """What was wrong with each op that this process has moved to the CPU before it could spoil anything."""
        return self._ops.mended_faults

    @property
    def has_unchecked_ops(self) -> bool:
        """Whether any op has run on the GPU since `check_ops` was last called."""
        return bool(self._ops.unchecked)

    @property
    def watches_ops(self) -> bool:
        """Whether the ops that run on the GPU are watched."""
        return self._watcher.is_watching

    @functools.cached_property
    def memory(self) -> MemoryMonitor:
        """The attempt's one memory monitor."""
        guard = self._guard
        limit = guard.settings.monitor.memory_limit_mb
        return MemoryMonitor(limit, lambda: guard.steps_left(), report=guard.report_memory_finding)

    def check_ops(self) -> list[str]:
        """Compare each op that has run since the last time with the CPU, and return the names of those that agreed."""
        return self._ops.check_kept_calls()

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Run a block whose ops are the guard's own, and are shown to no check."""
        was_in_routine = self._watcher.is_in_routine
        self._watcher.is_in_routine = True
        try:
            with (
                torch._C._DisableTorchDispatch(),
                torch._C.DisableTorchFunction(),
                torch.autocast("mps", enabled=False),
            ):
                yield
        finally:
            self._watcher.is_in_routine = was_in_routine

    def widen_blame(self, fault: Fault) -> Fault:
        """Return the fault as it is. It names an op, and pinning that covers every layer."""
        return fault

    def versions(self) -> dict[str, str]:
        """Return the versions of PyTorch and Keras."""
        return {"torch": str(torch.__version__), "keras": keras.__version__}

    def prepare_model(self, model: Any, step: str) -> dict[str, str]:
        """Forget what was known of a model whose step function is made anew. No remedy depends on the model."""
        self._routines.forget(model)
        if step == "train":
            self._cpu_estimates = {}
        return {}

    @contextlib.contextmanager
    def running_step(self) -> Iterator[None]:
        """Return a context inside which every op is part of one step."""
        was_in_step = self._watcher.is_in_step
        self._watcher.is_in_step = True
        try:
            yield
        finally:
            self._watcher.is_in_step = was_in_step

    def run_step(self, model: Any, step: Any, batches: list[Any], run: Callable[[], Any]) -> Any:
        """Run a model's step function on its batches, wait for the GPU, and return the step's result."""
        if not self._guard.on_gpu:
            return run()
        watcher = self._watcher
        unwatched_runs = watcher.unwatched_runs
        began = time.perf_counter() - watcher.handler_seconds + watcher.seconds_on_cpu
        watcher.trail = 0
        result = self._routines.run(model, batches, run, caller=step)
        if step.name == "train" and watcher.is_watching and watcher.unwatched_runs == unwatched_runs:
            seconds = time.perf_counter() - watcher.handler_seconds + watcher.seconds_on_cpu - began
            rows = self.count_rows(batches)
            self._cpu_estimates[rows] = min(seconds / len(batches), self._cpu_estimates.get(rows, math.inf))
        if GlobalGenerators.include_the_gpu:
            torch.mps.synchronize()  # So that a hang, and the step's time, fall within the step.
        return result

    def read_state(self, model: Any) -> Arrays:
        """Return a copy of the model's weights, optimizer and metrics, and of the random generators."""
        return training_state.capture(model)

    def write_state(self, model: Any, state: Arrays) -> None:
        """Give the model a state that `read_state` has returned. Raises BadInput if it is another model's."""
        training_state.restore(model, state)

    def weights_are_finite(self, model: Any, state: Arrays | None = None) -> bool:
        """Return whether no trainable weight is NaN or infinite, judging by `state` if it is given."""
        return training_state.weights_are_finite(model, state)

    def create_pace_monitor(self, started: FitStarted) -> StepTimeMonitor:
        """Return a monitor that notices when the steps of this fit call turn slow."""
        return StepTimeMonitor(report=self._guard.report, varying_shapes=started.varying_shapes)

    def find_placement(self, model: Any) -> None:
        """Return None. An op that has no GPU kernel is reported when it is met."""

    def count_rows(self, batch: Any) -> int:
        """Return the length of the first tensor or array in a batch, or 0 if there is none."""
        shapes: Iterator[Any] = (getattr(part, "shape", ()) for part in keras.tree.flatten(batch))
        return next((shape[0] for shape in shapes if len(shape)), 0)

    def start_rivals(self, model: Any, batch: Any, deadline: float) -> CpuEstimate:
        """Return the CPU's estimated time for the training step. Raises ValueError if no whole step was watched."""
        if (seconds := self._cpu_estimates.get(self.count_rows(batch))) is None:
            raise ValueError("no whole step has been compared with the CPU")
        return CpuEstimate(seconds)

    def leave_gpu(self) -> None:
        """Stop watching, and send whatever asks for the GPU to the CPU."""
        self._watcher.stop()
        GlobalGenerators.include_the_gpu = False
        cpu_only.keep_torch_on_cpu(torch)
        cpu_only.keep_keras_on_cpu()

    def leave_gpu_if_unused(self) -> None:
        """Switch the plan to the CPU if the job has chosen that for Keras, and has put nothing on the GPU."""
        is_unused = self.watches_ops and not self._watcher.has_seen_the_gpu
        if self._guard.on_gpu and is_unused and _keras_device() == "cpu":
            self._guard.switch_to_cpu()

    def _choose_device(self) -> None:
        """Drop the plan's remedies that are for TensorFlow, and settle whether this process uses the GPU."""
        guard = self._guard
        kept = tuple(remedy for remedy in guard.plan.remedies if REMEDIES[name_of(remedy)].helps_under_torch)
        if unused := [remedy for remedy in guard.plan.remedies if remedy not in kept]:
            guard.report(Notice(f"Keras runs on PyTorch, so the run does without {', '.join(unused)}."))
        guard.plan = Plan(guard.plan.device if guard.on_gpu else "cpu", kept)
        if not guard.on_gpu:
            self.leave_gpu()
        elif not _keras_device().startswith(("mps", "cpu")):
            guard.report_unchecked(
                f"Keras runs on {_keras_device()}, and under PyTorch only MPS can be checked"
            )
        elif not torch.backends.mps.is_available():
            guard.do_without_gpu("PyTorch finds no MPS device")

    def _apply_pins(self) -> None:
        """Run the ops that the plan names on the CPU, and say which of its names are no ops."""
        for name in sorted(self._guard.plan.pinned_layers):
            if not self._ops.pins.add_by_name(name):
                self._guard.say_once(
                    f"pin_to_cpu:{name} is not applied. Under PyTorch it takes ops, such as aten.relu.default."
                )

    def _start_watching(self, other_threads: OtherThreads) -> None:
        """Watch the ops of every thread from now on."""
        if torch.mps.current_allocated_memory():
            self._guard.report_unchecked("the script has used the GPU before it imported Keras")
        # A compiled kernel stands for many ops, and none of them could be compared.
        torch.compiler.set_stance("force_eager")
        wrap(torch, "compile", self._compile)
        self._routines.install()
        other_threads.install()
        self._watcher.start()

    def _compile(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `torch.compile`, and say that it has no effect."""
        self._guard.say_once(
            "torch.compile is not used on the GPU, since its kernels cannot be checked op by op."
        )
        return stock(*args, **kwargs)


def _keras_device() -> str:
    """Return the device on which Keras makes its tensors, such as "mps" or "cpu"."""
    return str(keras.src.backend.torch.random.get_device())
