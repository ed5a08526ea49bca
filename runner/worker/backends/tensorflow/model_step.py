"""A model's training, evaluation or prediction step, on whatever the plan computes with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks import keras_compat
from macml.callbacks.comparing.graph_engine import engine_of
from macml.callbacks.comparing.step_graph import PYTHON
from macml.callbacks.engine import Engine
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.worker.backends.mlx.child import CannotMove
from macml.runner.worker.backends.step_function import Logs, TracedStep, plain
from macml.runner.worker.backends.tensorflow.backend import tensorflow_of
from macml.runner.worker.backends.tensorflow.bursts import Bursts
from macml.runner.worker.backends.tensorflow.keras_step import KerasStep
from macml.runner.worker.backends.tensorflow.reads import VariableReads
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.ledger import Call


class _Traced(BaseException):
    """Leaves a step once its graph is ready, before that runs."""


class ModelStep(KerasStep):
    """Stands in for a model's `train_function`, `test_function` or `predict_function`. See `StepFunction`."""

    no_more_data: tuple[type[BaseException], ...] = (StopIteration, tf.errors.OutOfRangeError)
    has_shown_hidden_state = False  # A graph shows that before it runs.

    def __init__(self, guard: Guard, model: keras.Model, name: str, stock: Callable[[Any], Any]) -> None:
        super().__init__(model, name, stock)
        self.latest_batch: Any = None
        self._guard = guard
        self._mlx = tensorflow_of(guard).mlx
        self._mlx_engine: Engine | None = None
        self._stays_on_tensorflow = False

    def __call__(self, source: Any) -> Any:
        """Make one call's steps on batches from `source`, and return what Keras's own function would."""
        if self._mlx.runtime is None and (self.is_eager or not self._guard.on_gpu):
            return self.stock(source)
        return self.on_batches(self.draw(source), source)

    def on_batches(
        self, batches: list[Any], source: Any, on_tensorflow: Callable[[], Any] | None = None
    ) -> Any:
        """Make the steps on batches already drawn from `source`: under MLX, or else by `on_tensorflow` or Keras."""
        self.latest_batch = batches[-1]
        if self._mlx.runtime is not None and not self._stays_on_tensorflow:
            try:
                return self.as_one_call([self._step_under_mlx(batch) for batch in batches])
            except CannotMove as error:
                self._stays_on_tensorflow = True
                self._mlx.keep_step_on_tensorflow(str(error))
        return on_tensorflow() if on_tensorflow else self.on_tensorflow(batches, source, self._guard.on_gpu)

    def trace(self, batches: list[Any], source: Any) -> TracedStep:
        """Have Keras build the step's graph without running it, and return what the graph shows."""
        if self.is_eager:
            return TracedStep(is_exact=False)
        traced: list[tuple[Any, Sequence[Any]]] = []

        def leave(function: Any, inputs: Sequence[Any], run: Any) -> None:
            """Keep the graph that is about to run, and abandon the step."""
            traced.append((function, inputs))
            raise _Traced

        with contextlib.suppress(_Traced), tensorflow_of(self._guard).graphs.step(leave):
            self.on_tensorflow(batches, source, one_at_a_time=True)
        function, inputs = traced[0]
        engine = engine_of(function)
        can_be_tried = engine.graph.obstacle is None and engine.graph.ops.isdisjoint(PYTHON)
        return TracedStep(not engine.graph.has_hidden_state, engine, inputs, can_be_tried)

    def watch_reads(self) -> VariableReads:
        """Start to watch which variables are read between two steps."""
        return VariableReads()

    def _step_under_mlx(self, batch: Any) -> Any:
        """Make one checked step in MLX's process, which is first sent the model if it lacks it."""
        checks = self._guard.checks
        is_first = self._mlx_engine is None
        if self._mlx_engine is None:
            assert self._mlx.runtime is not None
            with checks.checking_scope():
                checks.comparisons.announce_turn("mlx")
                self._mlx_engine = self._mlx.runtime.load(self.model, self.name, batch)
        checks.register_step(Call(self._mlx_engine, batch), tf.nest.flatten(batch))
        outputs = self._mlx_engine.step(batch)
        if is_first:
            self._mlx.note_moved_model()
        return outputs


class OwnPass(ModelStep):
    """Steps through an epoch or an evaluation for a loop of ours, in bursts where the data allows them."""

    def __init__(
        self, guard: Guard, model: keras.Model, name: str, batches: Batches, in_bursts: bool
    ) -> None:
        getattr(model, f"make_{name}_function")()
        super().__init__(guard, model, name, getattr(model, f"{name}_function"))
        self._batches = batches
        self._in_bursts = in_bursts
        self._epoch = 0
        self._source: Iterator[Any] | None = None
        self._burst_began = 0, guard.link.pulse.read()
        """The first batch of the burst under way, and the pulse before it."""

    @functools.cached_property
    def _bursts(self) -> list[Bursts]:
        """The loop for whole batches and perhaps one for a short last batch, or none if steps are made singly."""
        batches = self._batches
        if self._in_bursts and isinstance(batches, ArrayBatches) and batches.is_in_graph:
            with contextlib.suppress(
                Exception
            ):  # Single steps take over, and raise it again if it is the user's.
                return self._trace_bursts(batches)
        return []

    def _trace_bursts(self, batches: ArrayBatches) -> list[Bursts]:
        """Trace one loop for any size of batch or, where sizes matter, one for each of the epoch's sizes."""
        training = self.name == "train"
        # Keras weighs each output's logged loss by a batch's rows only if its trace knows them, and it traces every
        # size but the first as unknown. To log the same, the loops must know just as much.
        logs_each_output = not keras_compat.is_graph(self.model) or len(self.model.outputs) > 1
        if not (self._guard.on_gpu or logs_each_output):
            return [Bursts(self.model, batches, training)]
        beat = self._beat_in_burst if self._guard.on_gpu else None
        whole = min(batches.batch_size, batches.examples)
        short = batches.examples % whole
        bursts = [Bursts(self.model, batches, training, beat, whole)]
        if short:
            bursts.append(
                Bursts(self.model, batches, training, beat, short, knows_its_rows=not logs_each_output)
            )
        return bursts

    def begin(self, epoch: int, first: int = 0) -> None:
        """Prepare to read this epoch's batches, from batch `first` on."""
        self._epoch = epoch
        self._source = None if self._bursts else iter(self._batches.dataset(epoch, first))

    def advance(self, first: int, most: int = 1 << 30) -> tuple[int, Logs]:
        """Make some steps from batch `first` on, and return how many were made and the running metrics."""
        left = None if self._batches.steps is None else self._batches.steps - first
        if self._bursts:
            return self._run_burst(self._bursts[-1 if left == 1 else 0], first, most)
        stride = keras_compat.steps_per_execution(self.model)
        count = min(stride, left or stride)
        if count == stride or keras_compat.takes_batches(self.model):
            logs = self(self._source)
        else:  # Keras's own function would ask for more batches than there are.
            logs = self.on_tensorflow(self.draw(self._source), self._source, one_at_a_time=True)
        return count, dict(sorted(plain(logs).items()))

    def _run_burst(self, bursts: Bursts, first: int, most: int) -> tuple[int, Logs]:
        """Register a burst with the checks and run it. Returns how many steps it made, and the running metrics."""
        guard = self._guard
        with tensorflow_of(guard).graphs.unseen():
            if guard.on_gpu:
                self.latest_batch = bursts.batch(self._epoch, first)
                one_step = Call(engine_of(bursts.one_step), self.latest_batch)
                # Two turns show what a longer loop would.
                two_turns = bursts.arguments(self._epoch, first, 2)
                guard.checks.register_step(Call(engine_of(bursts.loop), two_turns, one_step), ())
                self._burst_began = first, guard.link.pulse.read()
            return bursts.run(self._epoch, first, min(most, bursts.next_count(guard.settings)))

    def _beat_in_burst(self, index: int) -> None:
        """Beat the pulse for one batch of a burst, so that the watchdog hears each step and knows where a crash came."""
        first, before = self._burst_began
        steps_done = int(index) - first if self.name == "train" else 0
        self._guard.link.pulse.beat(before.activity, before.step + steps_done)
