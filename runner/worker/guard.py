"""One attempt as the job sees it: the plan in force, the run folder and the way to the supervisor."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import MemoryMonitor, ParityCheck
from macml.callbacks.blame import alike
from macml.callbacks.events import Event, FaultSeen, Notice, ParityChecked, PlanApplied, Report
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan
from macml.runner.records.protocol import Activity, Assignment
from macml.runner.worker.link import Link
from macml.runner.worker.remedies import effects, fused_updates, micro_batch


class Guard:
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link, self.assignment = link, assignment
        self.plan, self.settings = assignment.plan, assignment.job.settings
        self.folder = Path(assignment.folder)
        self.model: keras.Model | None = None
        """The one at work, in which an error is looked for."""
        self.stopping_for_a_fault = False
        self.began = time.monotonic()
        self._steps_left: Callable[[], int | None] = lambda: None
        self._memory = MemoryMonitor(
            self.settings.monitor.memory_limit_mb, lambda: self._steps_left(), report=self.report
        )
        self._parity: dict[bool, ParityCheck] = {}
        self._said: set[str] = set()

    @property
    def may_move_to_cpu(self) -> bool:
        settings = self.settings
        return self.on_gpu and settings.fallback.enabled and settings.device != "gpu" and not settings.debug

    @property
    def checks_parity(self) -> bool:
        return self.on_gpu and self.settings.fallback.parity

    def memory_monitor(self, steps_left: Callable[[], int | None]) -> MemoryMonitor:
        """One for the whole attempt, since a leak may show only across a script's many calls."""
        self._steps_left = steps_left
        return self._memory

    def parity_check(
        self, model: keras.Model, batches: Any, report: Report, *, training: bool
    ) -> ParityCheck:
        """A loop of calls on one model keeps its check, whose graphs take seconds to trace."""
        if training not in self._parity or self._parity[training].model is not model:
            self._parity[training] = ParityCheck(batches, report=report)
            self._parity[training].set_model(model)
        return self._parity[training]

    def notice_hidden_gpu(self) -> None:
        if self.on_gpu and not tf.config.get_visible_devices("GPU"):
            self.plan = Plan("cpu", self.plan.remedies)
            self._report_plan()

    @property
    def on_gpu(self) -> bool:
        return self.plan.device == "gpu"

    def report(self, event: Event) -> None:
        if not isinstance(event, FaultSeen):
            self.link.send(event)
            return
        layers = alike(self.model, event.fault.layers) if self.model and event.fault.layers else ()
        self.link.ask(FaultSeen(replace(event.fault, step=self.link.pulse.read().step, layers=layers)))
        self.stopping_for_a_fault = self.link.told_to_stop

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.report(Notice(text))

    def agrees_with_cpu(
        self, parity: ParityCheck, step: int, *, training: bool, is_first: bool = False
    ) -> bool:
        """Run a parity check. What cannot be checked counts as agreeing, and the user is told."""
        self.link.pulse.beat(Activity.CHECKING)
        result = parity.check(step, training)
        self.link.pulse.beat(Activity.USER_CODE)
        # Before the first step it is no news: the step is about to raise the same error.
        if isinstance(result, ParityChecked) and result.not_checked and not is_first:
            self.say_once(f"The GPU's numbers are not checked against the CPU: {result.not_checked}")
        return not isinstance(result, FaultSeen)

    def apply_plan(self) -> None:
        """The part of the plan that needs TensorFlow, and must come before any of the user's code."""
        tf.config.threading.set_intra_op_parallelism_threads(self.assignment.threads)
        if not self.on_gpu:
            tf.config.set_visible_devices([], "GPU")
        elif not tf.config.list_physical_devices("GPU"):
            self._do_without_gpu()
        effects.apply(self.plan)
        self._report_plan()

    def adopt(self, model: keras.Model, *, training: bool) -> dict[str, str]:
        """The part of the plan that needs the model. Returns the remedies that do not fit it, with reasons."""
        self.model = model
        if not training:
            return {"legacy_optimizer": "Nothing is trained."}
        inexact, allowed = micro_batch.why_inexact(model), self.settings.fallback.allow_inexact_micro_batch
        reasons = {
            "legacy_optimizer": fused_updates.why_unfit(model.optimizer),
            "micro_batch": None if allowed else inexact,
        }
        unfit = {name: reason for name, reason in reasons.items() if reason}
        for name, reason in unfit.items():
            if self.plan.has(name):
                self.report(Notice(f"{name} is not applied. {reason}"))
                self.plan = self.plan.without(name)
                self._report_plan()
        if self.plan.micro_batches > 1 and inexact:
            self.say_once("As allowed, micro_batch changes the maths of this model.")
        self.split_batches(model)
        return unfit

    def split_batches(self, model: keras.Model) -> None:
        if self.plan.micro_batches > 1:
            micro_batch.install(model, self.plan.micro_batches)

    def _do_without_gpu(self) -> None:
        why = "the device plugin offers none" if machine.plugins() else "tensorflow-metal is not installed"
        if self.settings.device == "gpu":
            raise BadInput(f"device=gpu, but TensorFlow sees no GPU: {why}. Use device=auto or device=cpu.")
        self.report(Notice(f"Running on the CPU. TensorFlow sees no GPU: {why}."))
        self.plan = Plan("cpu", self.plan.remedies)

    def _report_plan(self) -> None:
        versions = {"tensorflow": tf.__version__, "keras": keras.__version__}
        self.report(PlanApplied(self.plan.device, self.plan.remedies, versions, self.assignment.threads))
