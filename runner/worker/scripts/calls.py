"""Stands in for `fit`, `evaluate` and `predict` on every Keras model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from macml.callbacks.events import DataLoaded, FaultKind, FitEnded, JobEnded, Notice
from macml.runner.data.batching.batches import Batches
from macml.runner.policy.diagnosis import Evidence, diagnose
from macml.runner.records import checkpoint_files
from macml.runner.records.protocol import Activity
from macml.runner.worker.failure import Diverged, describe
from macml.runner.worker.guard import Guard
from macml.runner.worker.link import Stop
from macml.runner.worker.loop.fit import FitCall, guarded_fit
from macml.runner.worker.scoring.final_scores import ScoredWeights, final_scores
from macml.runner.worker.scripts import replay
from macml.runner.worker.scripts.arguments import as_call
from macml.runner.worker.scripts.inference import Inference
from macml.runner.worker.state import checkpoint, training_state

MOST_FITS = 500

Arguments = dict[str, Any]
Stock = Callable[[Arguments], Any]


class Calls:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._inference = guard, Inference(guard)
        self._process, self._busy = os.getpid(), False
        self.fits = self.seen = 0
        self.trained: keras.Model | None = None
        self._train_batches: Batches | None = None

    @property
    def inputs(self) -> Any:
        """One batch, on which a model like the one trained last can be built."""
        return self._train_batches and self._train_batches.sample(1)[0][0]

    def install(self) -> None:
        self._stand_in("fit", self._fit)
        self._stand_in("evaluate", self._inference.evaluate)
        self._stand_in("predict", self._inference.predict)

    def _stand_in(self, name: str, guarded: Callable[[keras.Model, Arguments, Stock], Any]) -> None:
        stock = getattr(keras.Model, name)
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def method(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            ours = os.getpid() == self._process and threading.current_thread() is threading.main_thread()
            if self._busy or not ours or tf.inside_function():
                return stock(model, *args, **kwargs)
            bound = signature.bind(model, *args, **kwargs)
            bound.apply_defaults()

            def as_keras_would(changes: Arguments) -> Any:
                bound.arguments.update(changes)
                return stock(*bound.args, **bound.kwargs)

            with self._guarding(model):
                return guarded(model, dict(bound.arguments), as_keras_would)

        setattr(keras.Model, name, method)

    @contextlib.contextmanager
    def _guarding(self, model: keras.Model) -> Iterator[None]:
        """A stop or a device's fault ends the process here, since the script's `except` could swallow it."""
        guard, link = self._guard, self._guard.link
        self._busy, guard.model, self.seen = True, model, self.seen + 1
        guard.notice_hidden_gpu()
        if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
            guard.say_once("The script asks for another Keras backend, but macml-run always uses TensorFlow.")
        try:
            yield
        except Stop:
            link.leave(JobEnded(finished=False))
        except (tf.errors.OpError, Diverged) as error:
            raised = describe(error, importing=False, model=model)
            fault = diagnose(Evidence(device=guard.plan.device, error=raised))
            if guard.may_move_to_cpu and fault.kind is not FaultKind.USER_ERROR:
                link.leave(raised)
            raise
        finally:
            self._busy = False
            link.pulse.beat(Activity.USER_CODE)

    def _fit(self, model: keras.Model, given: Arguments, stock: Stock) -> Any:
        guard, index = self._guard, self.fits
        try:
            _check_guardable(model, index)
            call = as_call(model, given, index, nan_is_fatal=guard.may_move_to_cpu)
        except Exception as error:  # Keras may take what we cannot, and has the words for what it refuses.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            guard.say_once(f"This fit call runs as plain Keras, without checkpoints: {reason}.")
            return stock({})
        self.fits, self.trained, self._train_batches = index + 1, model, call.train
        stored = checkpoint.load_latest(guard.folder, index, guard.report)
        with contextlib.suppress(training_state.Mismatch):
            if stored is not None and stored.record["fingerprint"] == call.fingerprint:
                return (
                    replay.replay(model, call, stored)
                    if "finished" in stored.record
                    else self._train(model, call)
                )
        if stored is not None:
            guard.report(
                Notice(
                    f"Fit call {index + 1} has another model or other data than before the restart, so it trains "
                    "from the start. Seed what the script draws at random, and it can go on instead."
                )
            )
        checkpoint_files.discard(guard.folder, lambda place: place[0] >= index)
        return self._train(model, call)

    def _train(self, model: keras.Model, call: FitCall) -> Any:
        guard, scored = self._guard, ScoredWeights()
        guard.report(DataLoaded(guard.assignment.job.name, call.fingerprint, call.train.examples))
        end = guarded_fit(guard, model, call, also=[scored])
        # Reading a stream once more would move it on, and the script may read it after us.
        splits = {"": call.train, "val_": call.validation}
        again = {prefix: batches for prefix, batches in splits.items() if batches and batches.exact}
        metrics = final_scores(guard, model, end.logs, scored, again)
        replay.seal(guard, model, call, end.step)
        guard.report(FitEnded(end.step, metrics, call.index))
        return model.history


def _check_guardable(model: keras.Model, index: int) -> None:
    if index >= MOST_FITS:
        raise ValueError(f"only a script's first {MOST_FITS} are guarded")
    if getattr(model, "optimizer", None) is None:
        raise ValueError("the model is not compiled with an optimizer")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError("it is distributed over several replicas")
