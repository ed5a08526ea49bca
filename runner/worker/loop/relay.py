"""The one callback that Keras sees during a guarded epoch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from macml.runner.records.protocol import Activity
from macml.runner.worker.link import Link, Stop

Logs = dict[str, Any]

_BATCH_HOOKS = [f"on_{kind}batch_{edge}" for kind in ("", "train_", "test_") for edge in ("begin", "end")]


class TrainingRelay(keras.callbacks.Callback):
    """Passes on the batches alone. The guard itself begins and ends epochs, and the training as a whole."""

    def __init__(
        self,
        begin_epoch: Callable[[], None],
        begin_step: Callable[[], None],
        end_step: Callable[[Logs], None],
    ) -> None:
        super().__init__()
        self._begin_epoch, self._begin_step, self._end_step = begin_epoch, begin_step, end_step

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._begin_step()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._end_step(logs or {})


class EvaluationRelay(keras.callbacks.Callback):
    """Keeps the pulse going through an evaluation, and leaves it when told to stop."""

    def __init__(
        self, link: Link, callbacks: keras.callbacks.CallbackList, steps: int | None, seen: bool
    ) -> None:
        super().__init__()
        self._link, self._callbacks, self._steps, self._seen = link, callbacks, steps, seen

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._callbacks.on_test_begin(logs)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._callbacks.on_test_batch_begin(batch, logs)
        self._link.pulse.beat(activity_of(batch, 0, self._steps, self._seen))

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._link.pulse.beat(Activity.USER_CODE)
        self._callbacks.on_test_batch_end(batch, logs)
        if self._link.told_to_stop:
            raise Stop

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._link.pulse.beat(Activity.USER_CODE)
        self._callbacks.on_test_end(logs)


def activity_of(index: int, first: int, steps: int | None, shapes_seen: bool) -> Activity:
    """A pass may fill a buffer at its first batch and meet a new shape at its last, unless it has been made."""
    at_an_edge = index == first or (steps is not None and index >= steps - 1)
    return Activity.FIRST_STEP if at_an_edge and not shapes_seen else Activity.STEP


def alone(relay: keras.callbacks.Callback, model: keras.Model) -> keras.callbacks.CallbackList:
    """As a ready CallbackList, so that Keras adds no History or progress bar of its own."""
    return keras.callbacks.CallbackList([relay], model=model)


def acts_on_batches(callback: keras.callbacks.Callback) -> bool:
    return any(
        hook in vars(callback) or getattr(type(callback), hook) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )
