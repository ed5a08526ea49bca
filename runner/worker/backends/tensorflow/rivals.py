"""A traced training step on each device, to be timed in a race."""

from __future__ import annotations

import math
from typing import Any, NoReturn

from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.runner import machine
from macml.runner.worker.backends.mlx.child import CannotMove
from macml.runner.worker.backends.mlx.runtime import Runtime
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.ledger import Call


class GraphRivals:
    """One step on its own device, on the CPU and under MLX. MLX only rehearses, so its faults cannot harm the run."""

    def __init__(self, guard: Guard, call: Call, model: Any, batch: Any, deadline: float) -> None:
        """`call` is the step in hand. MLX gets the `model` and its `batch`, and must answer within the `deadline`."""
        with_mlx = model is not None and machine.mlx_has_a_gpu()
        self.names = ["cpu", "mlx"] if with_mlx else ["cpu"]
        self.failure: str | None = None
        self._checker = guard.checks.comparisons.checker
        self._own = call
        self._calls = {call.engine.name: call, "cpu": Call(call.engine.reference(call.batch), call.batch)}
        self._model = model
        self._batch = batch
        self._deadline = deadline
        self._runtime: Runtime | None = None

    def seconds_per_step(self, name: str) -> float:
        """Time the step on the named device. If that is MLX and it fails, note why and return infinity."""
        if name != "mlx":
            return self._time(self._calls[name])
        try:
            if self._runtime is None:
                self._runtime = Runtime(True, _raise_crashed, self._deadline)
                self._calls[name] = Call(self._runtime.load(self._model, "train", self._batch), self._batch)
            return self._time(self._calls[name])
        except TimeoutError:
            self.failure = f"it has not answered in {self._deadline:.0f} s"
        except Exception as error:
            self.failure = str(error).strip().partition("\n")[0][:300]
        return math.inf

    def seconds_without_update(self) -> float:
        """Time the step on the GPU without the ops that write variables, or return infinity if it is no graph."""
        engine = self._own.engine
        if not isinstance(engine, GraphEngine):
            return math.inf
        return self._time(Call(GraphEngine(engine.function, writes=False), self._own.batch))

    def close(self) -> None:
        """End MLX's process, if one was started."""
        if self._runtime is not None:
            self._runtime.close()

    def _time(self, call: Call) -> float:
        """Return the seconds that one rehearsal of the call takes."""
        return self._checker.seconds_per_step(call.engine, call.batch)


def _raise_crashed(return_code: int) -> NoReturn:
    """Take the death of MLX's process as its leaving the race."""
    raise CannotMove("its process has crashed")
