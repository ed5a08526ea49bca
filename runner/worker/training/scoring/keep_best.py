"""`train.keep=best`."""

from __future__ import annotations

import math
from typing import Any

import keras

from macml.runner.errors import BadInput
from macml.runner.records.metric_names import is_known, lower_is_better
from macml.runner.records.notices import tell


class KeepBest(keras.callbacks.Callback):
    """Ends the training on the weights of its best epoch."""

    def __init__(self, monitor: str, direction: str = "auto") -> None:
        super().__init__()
        self.monitor = monitor
        self.sign = 1 if direction == "min" or (direction == "auto" and lower_is_better(monitor)) else -1
        if direction == "auto" and not is_known(monitor):
            tell(
                f"Keeping the epoch with the highest {monitor}. If lower is better, set train.direction=min."
            )
        self.best = math.inf
        self.best_weights: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self.monitor not in logs:
            raise BadInput(
                f"train.monitor={self.monitor} is not a metric of this run. Choose from {', '.join(logs)}."
            )
        if self.sign * logs[self.monitor] < self.best:
            self.best, self.best_weights = self.sign * float(logs[self.monitor]), self.model.get_weights()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
