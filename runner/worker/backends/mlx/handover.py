"""Hands the steps of Keras's models over to MLX, and decides what happens to a step that cannot go there."""

from __future__ import annotations

from typing import NoReturn

from macml.callbacks.events import ErrorRaised, Fault, FaultKind, FaultSeen
from macml.runner import machine
from macml.runner.worker.backends.mlx.runtime import Runtime
from macml.runner.worker.guard.attempt import Guard


class MlxHandover:
    """Knows whether this attempt uses MLX, and whether any model has moved there."""

    def __init__(self, guard: Guard) -> None:
        self.runtime: Runtime | None = None
        """The process that computes the steps, or None while TensorFlow does."""
        self.has_moved_a_model = False
        self._guard = guard

    def start(self) -> Runtime:
        """Start MLX's process, and let it share the variables of this one."""
        guard = self._guard
        if guard.plan.device == "gpu" and not machine.mlx_has_a_gpu():
            guard.do_without_gpu("MLX sees no GPU")
        self.runtime = Runtime(guard.plan.device == "gpu", self._end_attempt, None)
        self.runtime.share_variables()
        return self.runtime

    def stop_using(self) -> None:
        """Leave all further steps to TensorFlow."""
        self.runtime = None

    def note_moved_model(self) -> None:
        """Record that a model has made a step under MLX, and tell the user what comes out otherwise there."""
        self.has_moved_a_model = True
        for sentence in self.runtime.differences if self.runtime else ():
            self._guard.say_once(sentence)

    def keep_step_on_tensorflow(self, reason: str) -> None:
        """Report that a step cannot run under MLX. If this returns, the step is to run on this process's CPU."""
        if self.runtime is None:
            return
        if self.has_moved_a_model:  # That one is worth the plan.
            self._guard.say_once(
                f"Some steps run on the CPU, since their model cannot run under MLX: {reason}."
            )
            return
        self._guard.report(
            FaultSeen(Fault(FaultKind.UNPORTABLE, f"this model cannot run under MLX: {reason}"))
        )
        self._guard.switch_to_cpu()

    def _end_attempt(self, return_code: int) -> NoReturn:
        """End the worker because MLX's process has died, with that process's return code as the evidence."""
        self._guard.flush_steps()
        self._guard.link.leave(ErrorRaised("child", "MLX's process has ended", return_code=return_code))
