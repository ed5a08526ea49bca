"""All that looks over a fit call's shoulder: the monitors, the parity check, the race and the NaN check."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras

from macml.callbacks import ParityCheck, PlacementMonitor, StepTimeMonitor
from macml.callbacks.comparing.comparison import CONFIRMING_BATCHES
from macml.callbacks.events import DeviceTimed, Event, Notice
from macml.callbacks.keras_compat import all_layers
from macml.runner.data.batching.batches import Batches
from macml.runner.worker.failure import Diverged
from macml.runner.worker.guard import Guard
from macml.runner.worker.loop.predict import in_parts
from macml.runner.worker.loop.race import Race
from macml.runner.worker.state.training_state import weights_are_finite


def random_augmentation(model: keras.Model) -> tuple[str, ...]:
    def is_random(layer: keras.layers.Layer) -> bool:
        return any(
            cls.__name__.startswith(("Rand", "AugMix", "CutMix", "MixUp")) for cls in type(layer).__mro__
        )

    return tuple(layer.name for layer in all_layers(model) if is_random(layer))


class Scrutiny:
    def __init__(
        self,
        guard: Guard,
        model: keras.Model,
        train: Batches,
        steps_left: Callable[[], int | None],
        nan_is_fatal: bool,
        fit: int,
    ) -> None:
        self._guard, self._model, self._nan_is_fatal = guard, model, nan_is_fatal
        self.monitors = [
            StepTimeMonitor(report=guard.report, varying_shapes=train.varying_shapes),
            # A second fit call is a sign of more to come, so its own end is not the run's.
            guard.memory_monitor((lambda: None) if fit else steps_left),
        ]
        self._parity: ParityCheck | None = None
        self._race = (
            Race(guard, model, train, steps_left, fit) if guard.on_gpu and guard.assignment.race else None
        )
        self._checked_at: int | None = None
        self._agreed = self._said_not_finite = False
        if guard.on_gpu:
            self.monitors.append(PlacementMonitor(report=guard.report))
        if guard.checks_parity:

            def samples() -> list[Any]:
                return [
                    in_parts(batch, guard.plan.micro_batches)[0] for batch in train.sample(CONFIRMING_BATCHES)
                ]

            self._parity = guard.parity_check(model, samples, self._report, training=True)

    def before_first_step(self, step: int) -> None:
        self.check(step)

    def after_last_step(self, step: int) -> None:
        self.check(step)
        if self._nan_is_fatal and not weights_are_finite(self._model):
            raise Diverged(f"the weights are NaN or infinite after step {step:,}")

    def check(self, step: int) -> None:
        if self._parity is not None and self._checked_at != step:
            self._agreed = self._guard.agrees_with_cpu(self._parity, step, training=True, is_first=not step)
            self._checked_at = step

    def check_if_due(self, step: int, loss: float | None) -> bool:
        due = self._parity is not None and self._checked_at != step and self._parity.due(loss)
        if due:
            self.check(step)
        return due

    def trusts(self, step: int) -> bool:
        """Whether no rollback could ever reach the weights as they are now."""
        rolls_back = self._parity is not None and self._guard.settings.fallback.enabled
        return not rolls_back or (self._agreed and self._checked_at == step)

    def check_loss(self, loss: float | None, step: int) -> None:
        if loss is None or math.isfinite(loss) or not self._nan_is_fatal:
            return
        # Loss scaling skips the update after an overflow, and an infinite loss may leave finite gradients.
        may_pass = math.isinf(loss) or hasattr(self._model.optimizer, "inner_optimizer")
        if may_pass and weights_are_finite(self._model):
            if not self._said_not_finite:
                self._said_not_finite = True
                self._guard.report(Notice(f"The loss is {loss} at step {step:,}, but the weights are sound."))
            return
        self.check(step)
        raise Diverged(f"the loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {step:,}")

    def race(self, seconds_per_step: float, epoch: int) -> None:
        if self._race is not None and self._race.saw_step(seconds_per_step, epoch):
            self._race = None

    def _report(self, event: Event) -> None:
        if isinstance(event, DeviceTimed):
            event = DeviceTimed(event.device, event.part, event.seconds * self._guard.plan.micro_batches)
            if self._race is not None:
                self._race.gradient_seconds[event.device] = event.seconds
        self._guard.report(event)
