"""The race: once the GPU is warm, time a copy of its step on the CPU."""

from __future__ import annotations

import time
from collections.abc import Callable

from macml.callbacks.comparing.step_comparison import gist_of
from macml.callbacks.events import DeviceTimed, Notice
from macml.runner.policy import race
from macml.runner.policy.pace import LONG_RUN_SECONDS, WORTH_MOVING, Pace
from macml.runner.worker.guard import Guard


class Race:
    def __init__(self, guard: Guard, steps_left: Callable[[], int | None], fit: int) -> None:
        self._guard, self._steps_left = guard, steps_left
        # A loop of short fit calls is a long run too. Its first, second, fourth and so on are raced.
        self._in_a_long_loop = fit.bit_count() == 1 and time.monotonic() - guard.began > LONG_RUN_SECONDS / 3
        self._gpu = Pace()
        self._warm = False

    def saw_step(self, seconds: float) -> bool:
        """Take one GPU step's time, and return whether the race is over."""
        if self._warm:
            self._gpu.add(seconds)
        self._warm = True
        left, gpu = self._steps_left(), self._gpu.seconds_per_step or 0.0
        if not race.can_be_judged(self._gpu, left, self._guard.checks.first_timings):
            return False
        if race.is_long(left, gpu) or self._in_a_long_loop:
            self._run(gpu)
        return True

    def _run(self, gpu: float) -> None:
        checks, report = self._guard.checks, self._guard.report
        report(DeviceTimed("gpu", "step", gpu))
        try:
            if (call := checks.latest) is None:
                raise ValueError("the step has no graph")
            with checks.at_work():
                comparison = checks.comparison_for(call)
                cpu = comparison.seconds_on_cpu(call.inputs)
                # Only if the update is what loses the race can another optimizer win it.
                loses = gpu >= WORTH_MOVING * cpu
                in_update = loses and comparison.seconds_on_gpu(call.inputs, with_update=False) < cpu
        except Exception as error:  # The race is ours, so its failure must not end the run.
            report(Notice(f"The devices were not raced: {gist_of(error)}"))
            return
        report(DeviceTimed("cpu", "step", cpu))
        report(race.judge(gpu, cpu, in_update))
