"""One attempt as the job sees it: the plan in force, the run folder and the way to the supervisor."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import keras
import tensorflow as tf

from macml.callbacks.blame import alike
from macml.callbacks.events import Event, FaultSeen, Notice, PlanApplied
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan
from macml.runner.protocol import Assignment
from macml.runner.worker import fused_updates, graph_switches, micro_batch, pinning
from macml.runner.worker.link import Link


class Guard:
    def __init__(self, link: Link, assignment: Assignment) -> None:
        self.link, self.assignment = link, assignment
        self.plan, self.settings = assignment.plan, assignment.job.settings
        self.folder = Path(assignment.folder)
        self.model: keras.Model | None = None
        """The one at work, in which an error is looked for."""
        self.stopping_for_a_fault = False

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

    def apply_plan(self) -> None:
        """The part of the plan that needs TensorFlow, and must come before any of the user's code."""
        tf.config.threading.set_intra_op_parallelism_threads(self.assignment.threads)
        if not self.on_gpu:
            tf.config.set_visible_devices([], "GPU")
        elif not tf.config.list_physical_devices("GPU"):
            self._do_without_gpu()
        graph_switches.apply(self.plan)
        if self.plan.has("legacy_optimizer"):
            fused_updates.install()
        if self.plan.pinned_layers or self.plan.has("cudnn_off"):
            pinning.install(self.plan.pinned_layers, no_cudnn=self.plan.has("cudnn_off"))
        self._report_plan()

    def adopt(self, model: keras.Model, *, training: bool) -> dict[str, str]:
        """The part of the plan that needs the model. Returns the remedies that do not fit it, with reasons."""
        self.model = model
        reasons = {
            "legacy_optimizer": fused_updates.why_unfit(model.optimizer)
            if training
            else "Nothing is trained.",
            "micro_batch": None
            if not training or self.settings.fallback.allow_inexact_micro_batch
            else micro_batch.why_inexact(model),
        }
        unfit = {name: reason for name, reason in reasons.items() if reason}
        for name, reason in unfit.items():
            if self.plan.has(name) and training:
                self.report(Notice(f"{name} is not applied. {reason}"))
                self.plan = self.plan.without(name)
                self._report_plan()
        if self.plan.micro_batches > 1:
            if training and micro_batch.why_inexact(model):
                self.report(Notice("As allowed, micro_batch changes the maths of this model."))
            micro_batch.install(model, self.plan.micro_batches)
        return unfit

    def _do_without_gpu(self) -> None:
        why = "the device plugin offers none" if machine.plugins() else "tensorflow-metal is not installed"
        if self.settings.device == "gpu":
            raise BadInput(f"device=gpu, but TensorFlow sees no GPU: {why}. Use device=auto or device=cpu.")
        self.report(Notice(f"Running on the CPU. TensorFlow sees no GPU: {why}."))
        self.plan = Plan("cpu", self.plan.remedies)

    def _report_plan(self) -> None:
        versions = {"tensorflow": tf.__version__, "keras": keras.__version__}
        self.report(PlanApplied(self.plan.device, self.plan.remedies, versions, self.assignment.threads))
