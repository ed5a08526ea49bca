"""The race: once a run is warm, time a copy of its step on the CPU, and under MLX where there is that.

The run's own steps give the time of the device that it is on. Heat can change a Mac's pace within seconds, so where
three devices compete they are timed in turn, in several heats. `policy/race.py` judges the results.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any

from macml.callbacks.comparing.checker import gist_of
from macml.callbacks.events import DeviceTimed, Notice
from macml.runner.policy import race
from macml.runner.policy.pace import LONG_RUN_SECONDS, WORTH_MOVING, Pace
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.backend import Rivals

_STEPS_IN_A_HEAT = 3
# For MLX to start and compile, and then for a few steps.
_DEADLINE_SECONDS = 30.0
_DEADLINE_STEPS = 10


class Race:
    """Follows the steps of one fit call until it can say whether another device would be faster."""

    def __init__(
        self, guard: Guard, steps_left: Callable[[], int | None], fit: int, model: Any = None
    ) -> None:
        self._guard = guard
        self._steps_left = steps_left
        self._model = model
        # A loop of short fit calls is a long run too. Its first, second, fourth and so on are raced.
        self._in_a_long_loop = fit.bit_count() == 1 and guard.age > LONG_RUN_SECONDS / 3
        self._own_device = "gpu" if guard.on_gpu else "mlx"
        self._pace = Pace()
        self._usual_rows = 0
        self._engines_met = -1
        self._since_the_heat: list[float] = []
        self._contest: tuple[race.Heats, Rivals] | None = None

    def add_step_time(self, seconds: float, steps: int, batch: Any) -> bool:
        """Take the time of a step or a burst, run a heat if one is due, and return whether the race is over."""
        if not self._guard.is_checked:
            return True
        if not self._is_a_usual_step(batch):
            return False
        if self._contest is not None:
            self._since_the_heat.append(seconds / steps)
            is_due = len(self._since_the_heat) == _STEPS_IN_A_HEAT
            return is_due and self._run_heats(statistics.median(self._since_the_heat), batch)
        self._pace.add(seconds, steps)
        left = self._steps_left()
        if not race.can_be_judged(self._pace, left, self._guard.checks.first_timings):
            return False
        own_seconds = self._pace.seconds_per_step or 0.0
        is_worth_racing = race.is_long(left, own_seconds) or self._in_a_long_loop
        return not is_worth_racing or self._run_heats(own_seconds, batch)

    def close(self) -> None:
        """End any process that the race has started."""
        if self._contest is not None:
            self._contest[1].close()
            self._contest = None

    def _is_a_usual_step(self, batch: Any) -> bool:
        """Return whether the last step had a whole batch, of a size seen before, and traced no new graph."""
        rows = self._guard.backend.count_rows(batch)
        engines_met = self._guard.checks.ledger.engines_met
        is_usual = rows == self._usual_rows and engines_met == self._engines_met
        self._usual_rows = max(rows, self._usual_rows)
        self._engines_met = engines_met
        return is_usual

    def _run_heats(self, own_seconds: float, batch: Any) -> bool:
        """Time the rivals until the run's own steps are needed again. Report any verdict, and return whether it came."""
        report = self._guard.report
        try:
            with self._guard.checks.checking_scope():
                heats, rivals = self._contest or self._open_contest(own_seconds, batch)
                if not self._time_in_turn(heats, rivals, own_seconds):
                    return False
                if rivals.failure:
                    report(Notice(f"MLX is out of the race: {rivals.failure}."))
                self.close()
                results = heats.results
                best = min(results.values())
                # Only if the update is what loses the race can another optimizer win it.
                in_update = (
                    results.get("gpu", 0.0) >= WORTH_MOVING * best and rivals.seconds_without_update() < best
                )
        except Exception as error:  # The race is ours, so its failure must not end the run.
            self.close()
            report(Notice(f"The devices were not raced: {gist_of(error)}"))
            return True
        for name, seconds in results.items():
            report(DeviceTimed(name, "step", seconds))
        if self._own_device == "gpu":
            report(race.judge(results["gpu"], results["cpu"], in_update, results.get("mlx", math.inf)))
        else:
            report(race.judge_under_mlx(results["mlx"], results["cpu"]))
        return True

    def _open_contest(self, own_seconds: float, batch: Any) -> tuple[race.Heats, Rivals]:
        """Start the rivals, and plan one heat for two devices or several where MLX takes part."""
        deadline = _DEADLINE_SECONDS + _DEADLINE_STEPS * own_seconds
        rivals = self._guard.backend.start_rivals(self._model, batch, deadline)
        names = list(dict.fromkeys([self._own_device, *rivals.names]))
        self._contest = race.Heats(names, race.HEATS if "mlx" in names else 1), rivals
        return self._contest

    def _time_in_turn(self, heats: race.Heats, rivals: Rivals, own_seconds: float) -> bool:
        """Add timings to the heats, and return whether that has decided the race."""
        while names := heats.next:
            for name in names:
                heats.add(name, own_seconds if name == self._own_device else rivals.seconds_per_step(name))
            if self._own_device in heats.next:  # Its next timing is of steps that are still to come.
                self._since_the_heat = []
                return False
        return True
