"""TensorFlow behind the guard's contract, with MLX as a child process that may take over the steps of Keras's models.

A script imports TensorFlow before it chooses its Keras, so this is set up in two goes. The constructor applies what
must come before TensorFlow's first op, and opens no device. `configure_keras` applies what must come before the first
layer is built. Nothing here imports Keras before that.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from macml.callbacks.comparing import python_calls
from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.callbacks.events import Fault, FitStarted, Notice, PlacementFound
from macml.runner import machine
from macml.runner.worker.backends.mlx.handover import MlxHandover
from macml.runner.worker.backends.tensorflow.graph_calls import GraphCalls
from macml.runner.worker.backends.tensorflow.graph_checks import run_checked
from macml.runner.worker.backends.tensorflow.op_checks import OpChecks
from macml.runner.worker.backends.tensorflow.rivals import GraphRivals
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.remedies import effects

if TYPE_CHECKING:
    from macml.callbacks import MemoryMonitor, StepTimeMonitor
    from macml.runner.worker.state.training_state import Arrays


def tensorflow_of(guard: Guard) -> TensorFlowBackend:
    """Return the guard's back end, for code that runs only under TensorFlow."""
    backend = guard.backend
    assert isinstance(backend, TensorFlowBackend)
    return backend


class TensorFlowBackend:
    """Applies a plan to TensorFlow and Keras, and shows each graph and op to the checks. See `guard/backend.py`."""

    def __init__(self, guard: Guard) -> None:
        self.graphs = GraphCalls(self._run_graph)
        self.mlx = MlxHandover(guard)
        self._guard = guard
        self._ops = OpChecks(guard)
        tf.config.threading.set_intra_op_parallelism_threads(guard.assignment.threads)
        if not guard.on_gpu:
            tf.config.set_visible_devices([], "GPU")
        effects.apply_to_tensorflow(guard.plan)
        self.graphs.install()
        if guard.on_gpu and guard.settings.fallback.parity:
            self._ops.listen()
            python_calls.record()
        guard.attach(self)

    def configure_keras(self) -> None:
        """Settle the device, apply the remedies that patch Keras, start MLX if the plan says so, and report the plan."""
        from macml.callbacks.comparing import gradient_marks
        from macml.runner.worker.remedies import precautions, rewrites
        from macml.runner.worker.remedies.tuning import fused_batch_norm

        guard = self._guard
        if guard.on_gpu and not tf.config.list_physical_devices("GPU"):
            why = (
                "the device plugin offers none" if machine.plugins() else "tensorflow-metal is not installed"
            )
            guard.do_without_gpu(f"TensorFlow sees no GPU: {why}")
        job = guard.assignment.job
        effects.apply_to_keras(guard.plan, by_kind=job.kind.owns_its_process)
        if guard.plan.engine == "mlx":
            self.memory.helpers.append(self.mlx.start().pid)
        tunes_the_cpu = job.kind.from_config and guard.plan.is_reference and not guard.plan.has("tuning_off")
        if tunes_the_cpu:
            fused_batch_norm.install()
        has_rewrites = tunes_the_cpu or effects.uses_rewrites(guard.plan)
        if guard.on_gpu or has_rewrites:
            gradient_marks.install()
        if has_rewrites:
            rewrites.install(guard.checks.checking_scope, self._give_way_to_plain_loops)
        guard.report_plan()
        fallback = guard.settings.fallback
        chooses_remedies = fallback.enabled and fallback.start_with is None
        if guard.on_gpu and chooses_remedies and machine.installed("tensorflow-metal"):
            packs_masks = guard.plan.has("gpu_tuning") and not guard.plan.has("cudnn_off")
            precautions.install(self._take_precaution, packs_masks)

    @property
    def has_unchecked_ops(self) -> bool:
        """Whether any op has run eagerly on the GPU since `check_ops` was last called."""
        return self._ops.heard.has_calls

    @property
    def watches_ops(self) -> bool:
        """Whether each op that runs eagerly on the GPU is heard."""
        return self._ops.heard.is_listening

    @functools.cached_property
    def memory(self) -> MemoryMonitor:
        """The attempt's one memory monitor."""
        from macml.callbacks import MemoryMonitor

        guard = self._guard
        limit = guard.settings.monitor.memory_limit_mb
        return MemoryMonitor(limit, lambda: guard.steps_left(), report=guard.report_memory_finding)

    def check_ops(self) -> list[str]:
        """Compare the latest call of each eager op with the CPU, and return the names of those that agreed."""
        return self._ops.check_latest()

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Run a block whose graphs and ops are the guard's own, and are shown to no check."""
        with self._ops.heard.paused(), self.graphs.unseen():
            yield

    def widen_blame(self, fault: Fault) -> Fault:
        """Return the fault with every layer added that runs the same kernels as those it names."""
        if not fault.layers or fault.op is not None:
            return fault
        from macml.callbacks.blame import with_alike

        return with_alike(fault)

    def versions(self) -> dict[str, str]:
        """Return the versions of TensorFlow and, once it is imported, of the Keras that the job uses."""
        # Our own code may be bound to tf_keras.
        keras = getattr(sys.modules.get("macml.callbacks.keras_compat"), "keras", sys.modules.get("keras"))
        loaded: dict[str, Any] = {"tensorflow": tf, "keras": keras}
        return {name: module.__version__ for name, module in loaded.items() if hasattr(module, "__version__")}

    def prepare_model(self, model: Any, step: str) -> dict[str, str]:
        """Apply `micro_batch` to the model's step, and drop and return the remedies that do not fit it."""
        from macml.runner.worker.remedies import micro_batch

        guard = self._guard
        if self.mlx.runtime is not None and guard.plan.micro_batches > 1 and step != "predict":
            guard.report(Notice("micro_batch is not applied. MLX takes each batch whole."))
            guard.change_plan(guard.plan.without("micro_batch"))
        unfit = (
            self._drop_unfit_remedies(model)
            if step == "train"
            else {"legacy_optimizer": "Nothing is trained."}
        )
        if guard.plan.micro_batches > 1 and step != "predict":
            micro_batch.install(model, guard.plan.micro_batches, step)
        return unfit

    def running_step(self) -> contextlib.AbstractContextManager[None]:
        """Return a context inside which every graph is part of one step."""
        return self.graphs.step()

    def read_state(self, model: Any) -> Arrays:
        """Return a copy of the model's weights, optimizer, metrics and the state of its random layers."""
        from macml.runner.worker.state import training_state

        return training_state.capture(model)

    def write_state(self, model: Any, state: Arrays) -> None:
        """Give the model a state that `read_state` has returned. Raises BadInput if it is another model's."""
        from macml.runner.worker.state import training_state

        training_state.restore(model, state)

    def weights_are_finite(self, model: Any, state: Arrays | None = None) -> bool:
        """Return whether no trainable weight is NaN or infinite, judging by `state` if it is given."""
        from macml.runner.worker.state import training_state

        return training_state.weights_are_finite(model, state)

    def create_pace_monitor(self, started: FitStarted) -> StepTimeMonitor:
        """Return a monitor that notices when the steps of this fit call turn slow."""
        from macml.callbacks import StepTimeMonitor

        return StepTimeMonitor(report=self._guard.report, varying_shapes=started.varying_shapes)

    def find_placement(self, model: Any) -> PlacementFound | None:
        """Return which ops of the latest step's graph have no GPU kernel, or None if that cannot be told."""
        from macml.callbacks.placement import placement_of

        call = self._guard.checks.ledger.latest
        with contextlib.suppress(Exception):  # This leans on TensorFlow's internals, and is not worth a run.
            if call is not None and isinstance(call.engine, GraphEngine):
                return placement_of(model, call.engine.function.graph)
        return None

    def count_rows(self, batch: Any) -> int:
        """Return the length of the first tensor in a batch, or 0 if there is none."""
        shapes = (getattr(part, "shape", None) for part in tf.nest.flatten(batch))
        return next((shape[0] or 0 for shape in shapes if shape and len(shape)), 0)

    def start_rivals(self, model: Any, batch: Any, deadline: float) -> GraphRivals:
        """Return the latest step on the CPU and under MLX, to be timed. Raises ValueError if that step was eager."""
        if (call := self._guard.checks.ledger.latest) is None:
            raise ValueError("the step has no graph")
        return GraphRivals(self._guard, call, model, batch, deadline)

    def leave_gpu(self) -> None:
        """Stop hearing eager ops, and hand no more steps to MLX."""
        self._ops.heard.stop()
        self.mlx.stop_using()

    def leave_gpu_if_hidden(self) -> None:
        """Switch the plan to the CPU if the job's own code has hidden the GPU from TensorFlow."""
        if self._guard.on_gpu and not tf.config.get_visible_devices("GPU"):
            self._guard.switch_to_cpu()

    def _run_graph(self, function: Any, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        """Run a graph that the job has called, and show it to the checks if it may compute on the GPU."""
        guard = self._guard
        if not self.graphs.in_step:
            self.leave_gpu_if_hidden()
        if not (guard.on_gpu and guard.is_own_process):
            return run()
        return run_checked(guard, function, inputs, run, in_step=self.graphs.in_step)

    def _drop_unfit_remedies(self, model: Any) -> dict[str, str]:
        """Take out of the plan each remedy that cannot train this model, and return all such remedies with reasons."""
        from macml.runner.worker.remedies import fused_updates, micro_batch

        guard = self._guard
        inexact = micro_batch.why_inexact(model)
        reasons = {
            "legacy_optimizer": fused_updates.why_unfit(model.optimizer),
            "micro_batch": None if guard.settings.fallback.allow_inexact_micro_batch else inexact,
        }
        unfit = {name: reason for name, reason in reasons.items() if reason}
        for name in filter(guard.plan.has, unfit):
            guard.report(Notice(f"{name} is not applied. {unfit[name]}"))
            guard.change_plan(guard.plan.without(name))
        if guard.plan.micro_batches > 1 and inexact:
            guard.say_once("As allowed, micro_batch changes the maths of this model.")
        return unfit

    def _take_precaution(self, remedy: str, reason: str) -> None:
        """Add to the plan a remedy that a layer has just been found to need."""
        guard = self._guard
        has_given_way = remedy == "pack_masks" and guard.plan.has("cudnn_off")
        if guard.on_gpu and not guard.plan.has(remedy) and not has_given_way:
            guard.say_once(f"Going on with {remedy}: {reason}.")
            guard.change_plan(guard.plan.adding(remedy))

    def _give_way_to_plain_loops(self, left_out: str) -> None:
        """Put `cudnn_off` in the place of `pack_masks`, if that is the rewrite that has been left out."""
        from macml.runner.worker.remedies import packed_masks, pinning

        if left_out == packed_masks.REWRITE and self._guard.plan.has("pack_masks"):
            pinning.without_cudnn()
            self._guard.change_plan(self._guard.plan.adding("cudnn_off"))
