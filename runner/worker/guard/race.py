"""The race: once the run is warm, time a copy of its step on the CPU, and under MLX where there is that."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import tensorflow as tf

from macml.callbacks.comparing.checker import gist_of
from macml.callbacks.comparing.graph_engine import GraphEngine
from macml.callbacks.events import DeviceTimed, Notice
from macml.runner import machine
from macml.runner.policy import race
from macml.runner.policy.pace import LONG_RUN_SECONDS, WORTH_MOVING, Pace
from macml.runner.worker import engines
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.background import Call

_STEPS_IN_A_HEAT = 3
# For MLX to start and compile, and then for a few steps.
_DEADLINE_SECONDS, _DEADLINE_STEPS = 30.0, 10


class Rivals:
    """A training step on each engine, to be timed. MLX only rehearses, so nothing that befalls it harms the run."""

    def __init__(
        self, guard: Guard, graph: Any, inputs: Any, model: Any, batch: Any, deadline: float
    ) -> None:
        """`graph` is the engine in hand, with its `inputs`. MLX gets the `model`, its `batch` and a `deadline`."""
        self._guard, self._model, self._batch, self._deadline = guard, model, batch, deadline
        self._engines = {graph.name: (graph, inputs), "cpu": (graph.reference(inputs), inputs)}
        self._runtime: engines.EngineProcess | None = None
        self.failure: str | None = None
        """Why MLX has dropped out."""

    def seconds_per_step(self, name: str) -> float:
        if name != "mlx":
            return self._guard.checks.seconds_per_step(*self._engines[name])
        try:
            if self._runtime is None:
                self._runtime = engines.start(name, True, _crashed, self._deadline)
                self._engines[name] = self._runtime.load(self._model, "train", self._batch), self._batch
            return self._guard.checks.seconds_per_step(*self._engines[name])
        except TimeoutError:
            self.failure = f"it has not answered in {self._deadline:.0f} s"
        except Exception as error:
            self.failure = str(error).strip().partition("\n")[0][:300]
        return math.inf

    def close(self) -> None:
        if self._runtime is not None:
            self._runtime.close()


def _crashed(return_code: int) -> NoReturn:
    raise engines.CannotMove("its process has crashed")


class Race:
    def __init__(
        self, guard: Guard, steps_left: Callable[[], int | None], fit: int, model: keras.Model | None = None
    ) -> None:
        self._guard, self._steps_left, self._model = guard, steps_left, model
        # A loop of short fit calls is a long run too. Its first, second, fourth and so on are raced.
        self._in_a_long_loop = fit.bit_count() == 1 and guard.age > LONG_RUN_SECONDS / 3
        self._runner = "gpu" if guard.on_gpu else "mlx"
        """Whose timings are the run's own steps."""
        self._pace, self._rows, self._engines_met = Pace(), 0, -1
        self._heats: race.Heats | None = None
        self._since_the_heat: list[float] = []
        self._rivals: Rivals | None = None

    def saw_step(self, seconds: float, steps: int, batch: Any) -> bool:
        """Take the time of a step or a burst, and return whether the race is over."""
        if not self._guard.is_checked:
            return True
        self._batch = batch
        met, self._engines_met = self._engines_met, self._guard.checks.engines_met
        if not self._has_its_usual_rows() or met != self._engines_met:  # The second was traced for this step.
            return False
        if self._heats is not None:
            self._since_the_heat.append(seconds / steps)
            is_due = len(self._since_the_heat) == _STEPS_IN_A_HEAT
            return is_due and self._run_a_heat(statistics.median(self._since_the_heat))
        self._pace.add(seconds, steps)
        left, own = self._steps_left(), self._pace.seconds_per_step or 0.0
        if not race.can_be_judged(self._pace, left, self._guard.checks.first_timings):
            return False
        return not (race.is_long(left, own) or self._in_a_long_loop) or self._run_a_heat(own)

    def _has_its_usual_rows(self) -> bool:
        """A short batch says nothing of whole ones, and the first of a new size may have been compiled."""
        shapes = (getattr(part, "shape", None) for part in tf.nest.flatten(self._batch))
        rows = next((shape[0] or 0 for shape in shapes if shape and len(shape)), 0)
        is_usual, self._rows = rows == self._rows, max(rows, self._rows)
        return is_usual

    def close(self) -> None:
        if self._rivals is not None:
            self._rivals.close()
            self._rivals = None

    def _run_a_heat(self, own: float) -> bool:
        checks, report = self._guard.checks, self._guard.report
        try:
            if (call := checks.latest) is None:
                raise ValueError("the step has no graph")
            with checks.at_work():
                if not self._time_in_turn(call, own):
                    return False
                results, in_update = self._results(call)
        except Exception as error:  # The race is ours, so its failure must not end the run.
            self.close()
            report(Notice(f"The devices were not raced: {gist_of(error)}"))
            return True
        for name, seconds in results.items():
            report(DeviceTimed(name, "step", seconds))
        report(
            race.judge(results["gpu"], results["cpu"], in_update, results.get("mlx", math.inf))
            if self._runner == "gpu"
            else race.judge_under_mlx(results["mlx"], results["cpu"])
        )
        return True

    def _time_in_turn(self, call: Call, own: float) -> bool:
        """Returns whether that has decided the race."""
        if self._heats is None or self._rivals is None:
            with_mlx = self._runner != "mlx" and self._model is not None and machine.mlx_has_a_gpu()
            names = [self._runner, "cpu", *["mlx"] * with_mlx]
            self._heats = race.Heats(names, race.HEATS if "mlx" in names else 1)
            deadline = _DEADLINE_SECONDS + _DEADLINE_STEPS * own
            self._rivals = Rivals(self._guard, call.engine, call.batch, self._model, self._batch, deadline)
        heats = self._heats
        while names := heats.next:
            for name in names:
                heats.add(name, own if name == self._runner else self._rivals.seconds_per_step(name))
            if self._runner in heats.next:  # Its next timing is of steps that are still to come.
                self._since_the_heat = []
                return False
        return True

    def _results(self, call: Call) -> tuple[dict[str, float], bool]:
        assert self._heats is not None
        if self._rivals is not None and self._rivals.failure:
            self._guard.report(Notice(f"MLX is out of the race: {self._rivals.failure}."))
        self.close()
        results = self._heats.results
        best = min(results.values())
        # Only if the update is what loses the race can another optimizer win it.
        loses = results.get("gpu", 0.0) >= WORTH_MOVING * best
        if not (loses and isinstance(call.engine, GraphEngine)):
            return results, False
        without_update = GraphEngine(call.engine.function, writes=False)
        return results, self._guard.checks.seconds_per_step(without_update, call.batch) < best
