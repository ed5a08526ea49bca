"""How a fit call went, epoch by epoch: which epoch was the best, which was exported, and whether it stopped early."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from macml.runner.records.story import Story

_OVERFIT = 0.05
_STILL_FALLING = 0.005


@dataclass(frozen=True)
class Learning:
    """A fit's metrics after each epoch, which the report draws and describes."""

    epochs: dict[int, dict[str, float]]
    """The metrics after each epoch, from 1."""
    final: dict[str, float]
    """The metrics of the exported weights. Empty unless the run has finished."""
    planned: int | None = None
    """How many epochs the fit call was to make, if it has ended."""
    reported_export: int | None = None
    """The exported epoch, from 1, if the worker has named it."""

    @classmethod
    def of_fit(cls, story: Story, fit: int | None = None) -> Learning:
        """Return how one of a run's fit calls went, by default the one that gives the run's metrics."""
        fit = story.scored_fit if fit is None else fit
        epochs = {epoch + 1: end.metrics for epoch, end in story.epoch_ends.get(fit, {}).items()}
        if story.status != "finished":
            return cls(epochs, {})
        planned = story.fits[fit].epochs if fit in story.fits else None
        if fit != story.scored_fit:
            return cls(epochs, {}, planned)
        reported = None if story.exported_epoch is None else story.exported_epoch + 1
        return cls(epochs, story.metrics, planned, reported)

    @property
    def stopped_early(self) -> bool:
        """Return whether the fit call ended before its last planned epoch."""
        return bool(self.epochs and self.planned and max(self.epochs) < self.planned)

    @property
    def length_sentence(self) -> str:
        """Say how many epochs were trained and which of them was exported, or return "" if none has ended."""
        if not self.epochs:
            return ""
        last = max(self.epochs)
        if self.stopped_early:
            trained = f"Stopped early, after epoch {last:,} of {self.planned:,}."
        else:
            trained = f"Trained to epoch {last:,}."
        if self.exported is None:
            return trained
        return f"{trained} The exported weights are those of epoch {self.exported:,}."

    def curve(self, name: str) -> dict[int, float]:
        """Return a metric's finite values by epoch, in order."""
        found = ((epoch, metrics.get(name, math.nan)) for epoch, metrics in sorted(self.epochs.items()))
        return {epoch: value for epoch, value in found if math.isfinite(value)}

    @property
    def exported(self) -> int | None:
        """Return the epoch whose loss matches that of the exported weights, or None.

        An average of weights belongs to no epoch.
        """
        if self.reported_export is not None:
            return self.reported_export
        name = "val_loss" if "val_loss" in self.final else "loss"
        gaps = {
            epoch: abs(value - self.final.get(name, math.inf)) for epoch, value in self.curve(name).items()
        }
        nearest = min(reversed(gaps), key=gaps.__getitem__, default=None)
        if nearest and name in self.final and gaps[nearest] <= 1e-4 * abs(self.final[name]):
            return nearest
        return None

    @property
    def sentence(self) -> str:
        """Return a sentence that names the best epoch, and says whether the model was still improving, had
        levelled off or overfitted.
        """
        held_out = self.curve("val_loss")
        trained = self.curve("loss")
        if len(held_out) < 2:
            if held_out or not trained:
                return ""
            return "With no validation data, there is no way to tell whether it overfitted."
        best = min(held_out, key=held_out.__getitem__)
        last = max(held_out)
        values = list(held_out.values())
        size = abs(held_out[best]) or 1.0
        lowest = held_out[best]
        # The mean of the last tenth, so that one noisy epoch of a long run decides nothing.
        stretch = max(1, len(values) // 10)
        at_the_end = statistics.fmean(values[-stretch:])
        before = statistics.fmean(values[-2 * stretch : -stretch])
        rise = (at_the_end - lowest) / size
        if best > last - stretch and (before - at_the_end) / size > _STILL_FALLING:
            trend = "it was still improving, so more epochs may help"
        elif rise <= _OVERFIT:
            trend = "it had levelled off, without overfitting"
        elif trained.get(last, math.inf) < trained.get(best, -math.inf):
            trend = f"after that it overfitted: val_loss rose by {rise:.0%} while the training loss fell"
        else:
            trend = (
                f"after that it got worse: val_loss rose by {rise:.0%}, and the training loss did not fall"
            )
        exported = self.exported
        opening = f"Its best epoch was {best:,} of {last:,}"
        if exported == best:
            return f"{opening}, the one exported, and {trend}."
        if exported is None:
            return f"{opening}, and {trend}."
        return f"{opening}, and {trend}. The exported weights are those of epoch {exported:,}."
