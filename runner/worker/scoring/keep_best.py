"""`train.keep=best`."""

from __future__ import annotations

import math
from typing import Any

import keras

from macml.runner.errors import BadInput
from macml.runner.records.ranking import lower_is_better


class KeepBest(keras.callbacks.Callback):
    """Ends the training on the weights of its best epoch."""

    def __init__(self, monitor: str) -> None:
        super().__init__()
        self.monitor = monitor
        self.best = math.inf
        self.best_weights: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self.monitor not in logs:
            raise BadInput(
                f"train.monitor={self.monitor} is not a metric of this run. Choose from {', '.join(logs)}."
            )
        sign = 1 if lower_is_better(self.monitor) else -1
        if sign * logs[self.monitor] < self.best:
            self.best, self.best_weights = sign * float(logs[self.monitor]), self.model.get_weights()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
