"""One attempt as the job sees it: the plan in force, the run folder and the way to the supervisor.

Importing this does not import TensorFlow, since a script may set variables that TensorFlow reads as it loads.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from macml.callbacks.events import (
    ErrorRaised,
    Event,
    Fault,
    FaultKind,
    FaultSeen,
    Notice,
    PlanApplied,
)
from macml.callbacks.patching import take_all_off
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan
from macml.runner.records.protocol import Assignment
from macml.runner.worker import engines
from macml.runner.worker.engines.tensorflow.graph_calls import GraphCalls, is_main_thread
from macml.runner.worker.guard.reporter import Reporter
from macml.runner.worker.link import Link

if TYPE_CHECKING:
    import keras

    from macml.callbacks import MemoryMonitor
    from macml.runner.worker.guard.checks import Checks


class Guard(Reporter):
    """Its fields are for others to read. Only its own methods change them."""

    memory: MemoryMonitor
    """One for the whole attempt, since a leak may show only across a script's many calls."""
    checks: Checks

    def __init__(self, link: Link, assignment: Assignment) -> None:
        super().__init__(link, assignment)
        self.plan, self.graphs, self._process = assignment.plan, GraphCalls(self._watch_graph), os.getpid()
        self.model: keras.Model | None = None
        """The one at work, in which an error is looked for."""
        self.unfit_remedies: dict[str, str] = {}
        """Those that do not fit the model that was last adopted for training, with reasons."""
        self.runtime: engines.EngineProcess | None = None
        """What computes the steps of Keras's models, if TensorFlow does not."""
        self.has_moved_a_model = False

    @property
    def on_gpu(self) -> bool:
        """Whether TensorFlow computes there. Under MLX it does not."""
        return self.plan.tensorflow_has_the_gpu

    @property
    def is_checked(self) -> bool:
        return not self.plan.is_reference

    @property
    def may_move_to_cpu(self) -> bool:
        return self.is_checked and self._takes_remedies and self.settings.device != "gpu"

    @property
    def may_move(self) -> bool:
        return self.may_move_to_cpu or (self.on_gpu and self._takes_remedies and machine.mlx_has_a_gpu())

    @property
    def _takes_remedies(self) -> bool:
        return self.settings.fallback.enabled and not self.settings.debug

    def works_on(self, model: keras.Model | None) -> None:
        self.model = model

    def moved_a_model(self) -> None:
        self.has_moved_a_model = True
        for sentence in self.runtime.differences if self.runtime else ():
            self.say_once(sentence)

    def _report_memory(self, event: Event) -> None:
        is_leak = isinstance(event, FaultSeen) and event.fault.kind is FaultKind.LEAK
        if is_leak and self.assignment.race:
            self.checks.time_the_cpu()  # So that the ladder can tell whether fresh processes still beat it.
        self.report(event)

    def ran_unseen(self, reason: str, by_choice: bool = False) -> None:
        """TensorFlow has computed something where no check can reach it. On the CPU that needs none."""
        if self.on_gpu:
            self.unchecked(reason, by_choice=by_choice)

    def cannot_move(self, reason: str) -> None:
        """Under MLX, a step must stay with TensorFlow. If this returns, it is to run on the CPU in this worker."""
        if self.runtime is None:
            return
        if self.has_moved_a_model:  # That one is worth the plan.
            self.say_once(f"Some steps run on the CPU, since their model cannot run under MLX: {reason}.")
            return
        self.report(FaultSeen(Fault(FaultKind.UNPORTABLE, f"this model cannot run under MLX: {reason}")))
        self.go_on_with_the_cpu()

    def go_on_with_the_cpu(self) -> None:
        self.plan, self.runtime = Plan("cpu", self.plan.without("mlx").remedies), None
        self.report_plan()
        if "checks" in vars(self):
            self.checks.ops.stop()

    def verify(self) -> None:
        """However the job ends, all that it has run on the GPU is checked first."""
        if "checks" in vars(self) and os.getpid() == self._process and is_main_thread():
            self.checks.verify()

    def close(self) -> None:
        """Before the process takes another job."""
        atexit.unregister(self.verify)
        self.checks.ops.stop()
        take_all_off()

    def _watch_graph(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        if self.on_gpu and not self.graphs.in_step:
            self.notice_hidden_gpu()
        if not self.on_gpu or os.getpid() != self._process:
            return run()
        return self._graph_checks.run(function, inputs, run, self.graphs.in_step)

    def configure_tensorflow(self) -> None:
        """The part of the plan that must come before TensorFlow's first op. It opens no device."""
        import tensorflow as tf

        from macml.callbacks.comparing import python_calls
        from macml.runner.worker.guard.checks import Checks
        from macml.runner.worker.guard.graph_checks import GraphChecks
        from macml.runner.worker.remedies import effects

        tf.config.threading.set_intra_op_parallelism_threads(self.assignment.threads)
        if not self.on_gpu:
            tf.config.set_visible_devices([], "GPU")
        effects.on_tensorflow(self.plan)
        self.checks = Checks(self, self.graphs.unseen)
        self._graph_checks = GraphChecks(self, self.checks)
        self.graphs.install()
        if self.on_gpu and self.settings.fallback.parity:
            self.checks.ops.listen()
            python_calls.record()
            atexit.register(self.verify)

    def configure_keras(self) -> None:
        """The part that must come before the first layer is built."""
        import tensorflow as tf

        from macml.callbacks import MemoryMonitor
        from macml.callbacks.comparing import gradient_marks
        from macml.runner.worker.remedies import effects, precautions

        if self.on_gpu and not tf.config.list_physical_devices("GPU"):
            why = (
                "the device plugin offers none" if machine.plugins() else "tensorflow-metal is not installed"
            )
            self._do_without_gpu(f"TensorFlow sees no GPU: {why}")
        effects.on_keras(self.plan, by_kind=self.assignment.job.kind.owns_its_process)
        self.memory = MemoryMonitor(
            self.settings.monitor.memory_limit_mb, lambda: self.steps_left(), report=self._report_memory
        )
        if self.plan.engine != "tensorflow":
            self._start_runtime()
        if self.on_gpu:
            gradient_marks.install()
        self.report_plan()
        chooses = self.settings.fallback.enabled and self.settings.fallback.start_with is None
        if self.on_gpu and chooses and machine.installed("tensorflow-metal"):
            precautions.install(
                self._take_precaution, self.plan.has("gpu_tuning") and not self.plan.has("cudnn_off")
            )

    def _take_precaution(self, remedy: str, reason: str) -> None:
        if self.on_gpu and not self.plan.has(remedy):
            self.say_once(f"Going on with {remedy}: {reason}.")
            self._change_plan(self.plan.adding(remedy))

    def _change_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.report_plan()

    def notice_hidden_gpu(self) -> None:
        """The job's own code may have hidden it."""
        if self.on_gpu and not sys.modules["tensorflow"].config.get_visible_devices("GPU"):
            self.go_on_with_the_cpu()

    def adopt(self, model: keras.Model, step: str) -> dict[str, str]:
        """The part of the plan that needs the model, for its "train", "test" or "predict" step.

        Returns the remedies that do not fit it, with reasons.
        """
        from macml.runner.worker.remedies import fused_updates, micro_batch

        self.model, unfit = model, {"legacy_optimizer": "Nothing is trained."}
        if self.runtime is not None and self.plan.micro_batches > 1 and step != "predict":
            self.report(Notice("micro_batch is not applied. MLX takes each batch whole."))
            self._change_plan(self.plan.without("micro_batch"))
        if step == "train":
            inexact, allowed = (
                micro_batch.why_inexact(model),
                self.settings.fallback.allow_inexact_micro_batch,
            )
            reasons = {
                "legacy_optimizer": fused_updates.why_unfit(model.optimizer),
                "micro_batch": None if allowed else inexact,
            }
            unfit = {name: reason for name, reason in reasons.items() if reason}
            self.unfit_remedies = unfit
            for name in filter(self.plan.has, unfit):
                self.report(Notice(f"{name} is not applied. {unfit[name]}"))
                self._change_plan(self.plan.without(name))
            if self.plan.micro_batches > 1 and inexact:
                self.say_once("As allowed, micro_batch changes the maths of this model.")
        if self.plan.micro_batches > 1 and step != "predict":
            micro_batch.install(model, self.plan.micro_batches, step)
        return unfit

    def _start_runtime(self) -> None:
        def on_death(return_code: int) -> NoReturn:
            self.flush()
            self.link.leave(ErrorRaised("child", "MLX's process has ended", return_code=return_code))

        if self.plan.device == "gpu" and not machine.mlx_has_a_gpu():
            self._do_without_gpu("MLX sees no GPU")
        self.runtime = engines.start(self.plan.engine, self.plan.device == "gpu", on_death)
        self.runtime.share_variables()
        self.memory.helpers.append(self.runtime.pid)

    def _do_without_gpu(self, cause: str) -> None:
        if self.settings.device == "gpu":
            raise BadInput(f"device=gpu, but {cause}. Use device=auto or device=cpu.")
        self.report(Notice(f"Running on the CPU. {cause}."))
        self.plan = Plan("cpu", self.plan.without("gpu_tuning").remedies)
        self.checks.ops.stop()

    def report_plan(self) -> None:
        # Ours may be bound to tf_keras.
        keras = getattr(sys.modules.get("macml.callbacks.keras_compat"), "keras", sys.modules.get("keras"))
        loaded: dict[str, Any] = {"tensorflow": sys.modules.get("tensorflow"), "keras": keras}
        versions = {
            name: module.__version__ for name, module in loaded.items() if hasattr(module, "__version__")
        }
        self.report(PlanApplied(self.plan.device, self.plan.remedies, versions, self.assignment.threads))
