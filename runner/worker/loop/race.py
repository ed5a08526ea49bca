"""The race: once the GPU is warm, time real steps of a CPU copy against it."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable

import keras
import tensorflow as tf

from macml.callbacks.events import DeviceTimed, Notice
from macml.callbacks.twin import cpu_twin
from macml.runner.data.batching.batches import Batches
from macml.runner.policy import race
from macml.runner.policy.pace import BEYOND_DOUBT, LONG_RUN_SECONDS, WORTH_MOVING, Pace
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard import Guard
from macml.runner.worker.remedies import micro_batch

_MEASURE_SECONDS = 1.0
_MOST_CPU_STEPS = 50


class Race:
    def __init__(
        self, guard: Guard, model: keras.Model, train: Batches, steps_left: Callable[[], int | None], fit: int
    ) -> None:
        self._guard, self._model, self._train, self._steps_left = guard, model, train, steps_left
        # A loop of short fit calls is a long run too. Its first, second, fourth and so on are raced.
        self._in_a_long_loop = fit.bit_count() == 1 and time.monotonic() - guard.began > LONG_RUN_SECONDS / 3
        self._gpu = Pace()
        self._warm = False
        self.gradient_seconds: dict[str, float] = {}
        """What the parity check measured on each device: a step without its update."""

    def saw_step(self, seconds: float, epoch: int) -> bool:
        """Take one GPU step's time, and return whether the race is over."""
        if self._warm:
            self._gpu.add(seconds)
        self._warm = True
        left = self._steps_left()
        # With no forecast to go by, a run shows that it is long by lasting.
        settled = self._gpu.is_settled(_MEASURE_SECONDS if left is not None else LONG_RUN_SECONDS / 3)
        gpu = self._gpu.seconds_per_step or 0.0
        # One warm step will do where it only confirms what the parity check has timed.
        timed = self.gradient_seconds
        confirmed = min(gpu, timed.get("gpu", 0.0)) > BEYOND_DOUBT * timed.get("cpu", math.inf)
        if not (settled or (confirmed and left is not None)):
            return False
        if left is None or left * gpu > LONG_RUN_SECONDS or self._in_a_long_loop:
            self._run(gpu, epoch)
        return True

    def _run(self, gpu: float, epoch: int) -> None:
        report = self._guard.report
        report(DeviceTimed("gpu", "step", gpu))
        at_least = self.gradient_seconds.get("cpu", 0.0)
        if at_least > WORTH_MOVING * gpu:
            report(Notice(f"The GPU is at least {at_least / gpu:.1f}x faster for this model."))
            return
        try:
            cpu = self._time_the_cpu(epoch)
        except Exception as error:  # The race is ours, so its failure must not end the run.
            report(Notice(f"The devices were not raced: {str(error).strip().splitlines()[0][:200]}"))
            return
        report(DeviceTimed("cpu", "step", cpu))
        # Only if the update is what loses the race can another optimizer win it.
        report(race.judge(gpu, cpu, in_update=self.gradient_seconds.get("gpu", gpu) < cpu))

    def _time_the_cpu(self, epoch: int) -> float:
        pulse, train = self._guard.link.pulse, self._train
        pulse.beat(Activity.USER_CODE)
        twin = cpu_twin(self._model)
        if self._guard.plan.micro_batches > 1:
            micro_batch.install(twin, self._guard.plan.micro_batches)
        step = tf.function(twin.train_step, reduce_retracing=True)
        times: list[float] = []
        with tf.device("/CPU:0"):
            # A pure source can be read twice, so its cost counts on both sides.
            batches = iter(train.dataset(epoch).repeat()) if train.exact else itertools.cycle(train.sample(4))
            while len(times) < 3 or (len(times) < _MOST_CPU_STEPS and sum(times[1:]) < _MEASURE_SECONDS / 2):
                began = time.monotonic()
                tf.nest.map_structure(lambda value: value.numpy(), step(next(batches)))
                times.append(time.monotonic() - began)
                pulse.beat(Activity.USER_CODE)
        return statistics.median(times[1:])
