"""Learning-rate schedules whose lengths are fractions of the run."""

from __future__ import annotations

from typing import Any

import keras

from macml.runner.errors import BadInput


def cosine(learning_rate: float, total_steps: int, warmup: float, final: float) -> Any:
    """Return a schedule that warms up for the fraction `warmup` of the run, then decays along a cosine to
    `final` times the rate.
    """
    rising = int(warmup * total_steps)
    if not rising:
        return keras.optimizers.schedules.CosineDecay(learning_rate, total_steps, alpha=final)
    return keras.optimizers.schedules.CosineDecay(
        learning_rate / (rising + 1),
        total_steps - rising,
        final,
        warmup_target=learning_rate,
        warmup_steps=rising,
    )


def piecewise(learning_rate: float, total_steps: int, at: list[float], factor: float) -> Any:
    """Return a schedule that multiplies the rate by `factor` at each fraction of the run in `at`."""
    if not at:
        raise BadInput("schedule.at needs at least one fraction of the run, as in 'schedule.at=[0.5,0.75]'.")
    return keras.optimizers.schedules.PiecewiseConstantDecay(
        [int(fraction * total_steps) for fraction in sorted(at)],
        [learning_rate * factor**drops for drops in range(len(at) + 1)],
    )


def exponential(learning_rate: float, total_steps: int, final: float) -> Any:
    """Return a schedule that decays exponentially, to `final` times the rate at the last step."""
    if final <= 0:
        raise BadInput("schedule.final must be above 0: an exponential decay never reaches it.")
    return keras.optimizers.schedules.ExponentialDecay(learning_rate, total_steps, final)
