"""`ModelStep`: a model's training, evaluation or prediction step, on whatever the plan computes with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.engine import Engine
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.worker.engines import CannotMove
from macml.runner.worker.engines.tensorflow.bursts import Bursts
from macml.runner.worker.engines.tensorflow.keras_step import KerasStep, Logs, plain
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.background import Call


class ModelStep(KerasStep):
    def __init__(self, guard: Guard, model: keras.Model, name: str, stock: Callable[[Any], Any]) -> None:
        super().__init__(model, name, stock)
        self._guard, self._stays = guard, False
        self._engine: Engine | None = None
        self.latest_batch: Any = None

    def __call__(self, source: Any) -> Any:
        """In place of one call of Keras's own function."""
        if self._guard.runtime is None and (self.is_eager or not self._guard.on_gpu):
            return self.stock(source)
        return self.on_batches(self.draw(source), source)

    def on_batches(
        self, batches: list[Any], source: Any, on_tensorflow: Callable[[], Any] | None = None
    ) -> Any:
        """The same call, on batches that have been drawn from `source`."""
        self.latest_batch = batches[-1]
        if self._guard.runtime is not None and not self._stays:
            try:
                return self.as_one_call(list(map(self._in_the_runtime, batches)))
            except CannotMove as error:
                self._stays = True
                self._guard.cannot_move(str(error))
        return on_tensorflow() if on_tensorflow else self.on_tensorflow(batches, source, self._guard.on_gpu)

    def _in_the_runtime(self, batch: Any) -> Any:
        guard, is_first = self._guard, self._engine is None
        assert guard.runtime is not None
        if self._engine is None:
            with guard.checks.at_work(guard.plan.engine):
                self._engine = guard.runtime.load(self.model, self.name, batch)
        guard.checks.saw(Call(self._engine, batch), tf.nest.flatten(batch))
        outputs = self._engine.step(batch)
        if is_first:
            guard.moved_a_model()
        return outputs


class OwnPass(ModelStep):
    """For a loop of ours, which knows its batches. A burst is only a larger count of steps."""

    def __init__(
        self, guard: Guard, model: keras.Model, name: str, batches: Batches, in_bursts: bool
    ) -> None:
        getattr(model, f"make_{name}_function")()
        super().__init__(guard, model, name, getattr(model, f"{name}_function"))
        self._batches, self._in_bursts = batches, in_bursts
        self._source: Iterator[Any] | None = None

    @functools.cached_property
    def _bursts(self) -> list[Bursts]:
        """On the GPU, one for the whole batches and one for a short last batch."""
        batches, training = self._batches, self.name == "train"
        if self._in_bursts and isinstance(batches, ArrayBatches) and batches.is_in_graph:
            with contextlib.suppress(
                Exception
            ):  # Single steps take over, and raise it again if it is the user's.
                if not self._guard.on_gpu:
                    return [Bursts(self.model, batches, training)]
                sizes = min(batches.batch_size, batches.examples), batches.examples % batches.batch_size
                return [
                    Bursts(self.model, batches, training, self._beat, rows)
                    for rows in dict.fromkeys(sizes)
                    if rows
                ]
        return []

    def begin(self, epoch: int, first: int = 0) -> None:
        self._epoch, self._source = epoch, None if self._bursts else iter(self._batches.dataset(epoch, first))

    def advance(self, first: int, most: int = 1 << 30) -> tuple[int, Logs]:
        """Some steps from batch `first` on. Returns how many, and the running metrics."""
        left = None if self._batches.steps is None else self._batches.steps - first
        if self._bursts:
            return self._burst(self._bursts[-1 if left == 1 else 0], first, most)
        stride, source = keras_compat.steps_per_execution(self.model), self._source
        count = min(stride, left or stride)
        if count == stride or keras_compat.takes_batches(self.model):
            logs = self(source)
        else:  # Keras's own function would ask for more batches than there are.
            logs = self.on_tensorflow(self.draw(source), source, one_at_a_time=True)
        return count, dict(sorted(plain(logs).items()))

    def _burst(self, bursts: Bursts, first: int, most: int) -> tuple[int, Logs]:
        guard = self._guard
        with guard.graphs.unseen():
            if guard.on_gpu:
                self.latest_batch = bursts.batch(self._epoch, first)
                one_step = Call(engine_of(bursts.one_step), self.latest_batch)
                # Two turns show what a longer loop would.
                guard.checks.saw(
                    Call(engine_of(bursts.loop), bursts.arguments(self._epoch, first, 2), one_step), ()
                )
                self._first, self._before = first, guard.link.pulse.read()
            return bursts.run(self._epoch, first, min(most, bursts.next_count(guard.settings)))

    def _beat(self, index: int) -> None:
        """So that the watchdog hears of each step in a burst, and a crash is known by its own."""
        done = (int(index) - self._first) * (self.name == "train")
        self._guard.link.pulse.beat(self._before.activity, self._before.step + done)
