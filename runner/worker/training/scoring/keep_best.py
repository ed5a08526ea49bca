"""`train.keep=best`."""

from __future__ import annotations

import math
from typing import Any

import keras

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.records.metric_names import without_split
from macml.runner.records.notices import tell
from macml.runner.worker.guard.step_reports import scalars
from macml.runner.worker.state.metric_directions import find_directions


class KeepBest(keras.callbacks.Callback):
    """Ends the training on the weights of its best epoch."""

    def __init__(self, monitor: str, direction: str = "auto") -> None:
        """Keep the metric to monitor and its direction, with no best epoch yet."""
        super().__init__()
        self.monitor = monitor
        self._direction = direction
        self.best = math.inf
        self.best_weights: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        """Keep a copy of the weights if the monitored metric is the best so far."""
        scores = scalars(logs)
        if self.monitor not in scores:
            hint = suggestion(self.monitor, scores, listed=0)
            raise BadInput(
                f"train.monitor={self.monitor} is not a metric of this run.{hint} Choose from {', '.join(scores)}."
            )
        value = scores[self.monitor]
        lower_is_better = self._choose_direction() == "min"
        score = value if lower_is_better else -value
        if score < self.best:
            self.best = score
            self.best_weights = self.model.get_weights()

    def _choose_direction(self) -> str:
        """Return "min" or "max" as configured or, since Keras builds metrics late, as the metric now says."""
        if self._direction != "auto":
            return self._direction
        direction = find_directions(self.model, [self.monitor]).get(without_split(self.monitor))
        if direction is None and self.best_weights is None:
            tell(
                f"Keeping the epoch with the highest {self.monitor}. If lower is better, set train.direction=min."
            )
        return direction or "max"

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        """Give the model the weights of its best epoch."""
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)
