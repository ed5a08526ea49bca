"""One attempt as the job sees it: the plan in force, the checks, the back end and the way to the supervisor.

A `Guard` exists before any back end does, since a script may set variables that its library reads as it loads, and
chooses that library itself. The back end attaches itself when the library has been imported.
"""

from __future__ import annotations

import atexit
import functools
import os
from typing import TYPE_CHECKING, Any

from macml.callbacks.events import Event, FaultKind, FaultSeen, Notice, PlanApplied
from macml.callbacks.patching import take_all_off
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan
from macml.runner.records.protocol import Assignment
from macml.runner.worker.guard.backend import Backend
from macml.runner.worker.guard.reporter import Reporter
from macml.runner.worker.link import Link
from macml.runner.worker.threads import is_main_thread

if TYPE_CHECKING:
    from macml.runner.worker.guard.checks import Checks


class Guard(Reporter):
    """The worker's side of an attempt. Its fields are for others to read, and only its own methods change them."""

    def __init__(self, link: Link, assignment: Assignment) -> None:
        super().__init__(link, assignment)
        self.plan = assignment.plan
        self.model: Any = None
        """The model at work, in which an error is looked for."""
        self.unfit_remedies: dict[str, str] = {}
        """The remedies that do not fit the model that was last prepared for training, with reasons."""
        self._backend: Backend | None = None
        self._process = os.getpid()

    @functools.cached_property
    def checks(self) -> Checks:
        """The checks and samples of this attempt."""
        # They need NumPy, and a script must not find that loaded, or its own thread settings would have no effect.
        from macml.runner.worker.guard.checks import Checks

        return Checks(self)

    @property
    def has_backend(self) -> bool:
        """Whether the job has imported a library that computes steps."""
        return self._backend is not None

    @property
    def backend(self) -> Backend:
        """The library that computes the steps. No step can be made before there is one."""
        assert self._backend is not None
        return self._backend

    @property
    def on_gpu(self) -> bool:
        """Whether this process computes on the GPU. Under MLX, only its child does."""
        return self.plan.tensorflow_has_the_gpu

    @property
    def is_checked(self) -> bool:
        """Whether steps need checks, which they do anywhere but on this process's CPU."""
        return not self.plan.is_reference

    @property
    def is_own_process(self) -> bool:
        """Whether the caller runs in the worker itself, and not in a child that the job has forked."""
        return os.getpid() == self._process

    @property
    def may_move(self) -> bool:
        """Whether the settings let the supervisor move the run to the CPU or to MLX after a fault."""
        if not self.settings.fallback.enabled or self.settings.debug:
            return False
        may_use_cpu = self.is_checked and self.settings.device != "gpu"
        return may_use_cpu or (self.on_gpu and machine.mlx_has_a_gpu())

    def attach(self, backend: Backend) -> None:
        """Take a back end, and see to it that its GPU work is checked even if the job exits abruptly."""
        self._backend = backend
        self.checks.add_watcher(backend)
        if self.on_gpu and self.settings.fallback.parity:
            atexit.register(self.verify)

    def drop_backend(self) -> None:
        """Stop using a back end that the job has imported but keeps off the GPU, before another takes its place."""
        if self._backend is not None:
            self._backend.leave_gpu()
            self.checks.comparisons.watchers.remove(self._backend)
            self._backend = None

    def set_active_model(self, model: Any) -> None:
        """Name the model that is about to compute, so that an error can be traced to one of its layers."""
        self.model = model

    def prepare_model(self, model: Any, step: str) -> dict[str, str]:
        """Apply the remedies that need the model, for its "train", "test" or "predict" step.

        Returns the remedies that do not fit it, each with the reason.
        """
        self.model = model
        unfit = self.backend.prepare_model(model, step)
        if step == "train":
            self.unfit_remedies = unfit
        return unfit

    def change_plan(self, plan: Plan) -> None:
        """Put another plan in force within this process, and report it."""
        self.plan = plan
        self.report_plan()

    def report_plan(self) -> None:
        """Tell the supervisor the plan that really holds, and the versions of the libraries."""
        versions = self._backend.versions() if self._backend is not None else {}
        self.report(PlanApplied(self.plan.device, self.plan.remedies, versions, self.assignment.threads))

    def switch_to_cpu(self) -> None:
        """Go on in this process on the CPU, as when the job has hidden the GPU or has made no use of it."""
        self.change_plan(Plan("cpu", self.plan.without("mlx").remedies))
        if self._backend is not None:
            self._backend.leave_gpu()

    def do_without_gpu(self, cause: str) -> None:
        """Plan for the CPU because there is no GPU, or raise BadInput if the user insists on one."""
        if self.settings.device == "gpu":
            raise BadInput(f"device=gpu, but {cause}. Use device=auto or device=cpu.")
        self.report(Notice(f"Running on the CPU. {cause}."))
        self.plan = Plan("cpu", self.plan.without("gpu_tuning").remedies)
        self.backend.leave_gpu()

    def report_unseen_work(self, reason: str, by_choice: bool = False) -> None:
        """Report work that no check could reach, unless it ran on the CPU and so needs none."""
        if self.on_gpu:
            self.report_unchecked(reason, by_choice=by_choice)

    def report_memory_finding(self, event: Event) -> None:
        """Pass on what the memory monitor has found. For a leak, time the CPU first."""
        is_leak = isinstance(event, FaultSeen) and event.fault.kind is FaultKind.LEAK
        if is_leak and self.assignment.race:
            self.checks.time_the_cpu()  # So that the ladder can tell whether fresh processes still beat it.
        self.report(event)

    def verify(self) -> None:
        """Check all GPU work that is still unchecked. A forked child and another thread do nothing."""
        if self.is_own_process and is_main_thread():
            self.checks.verify()

    def close(self) -> None:
        """Stop watching and take every patch off, before the process takes another job."""
        atexit.unregister(self.verify)
        self.backend.leave_gpu()
        take_all_off()
