"""How the training went, epoch by epoch: in a sentence, and as training against validation."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from macml.runner.records.metric_names import lower_is_better
from macml.runner.tracking.report.rendering import BLUE, INK, ORANGE, shortened, svg, use_log_scale

_MOST_METRICS = 6
_MOST_POINTS = 1000
_OVERFIT = 0.05
_STILL_FALLING = 0.005
_LOG_SCALE_FROM = 4
_ROOM_BELOW_VALIDATION = 10


@dataclass(frozen=True)
class Learning:
    """A fit's metrics after each epoch, which the report draws and describes."""

    epochs: dict[int, dict[str, float]]
    """The metrics after each epoch, from 1."""
    final: dict[str, float]
    """The metrics of the exported weights. Empty unless the run has finished."""

    def curve(self, name: str) -> dict[int, float]:
        """Return a metric's finite values by epoch, in order."""
        found = ((epoch, metrics.get(name, math.nan)) for epoch, metrics in sorted(self.epochs.items()))
        return {epoch: value for epoch, value in found if math.isfinite(value)}

    @property
    def exported(self) -> int | None:
        """Return the epoch whose loss matches that of the exported weights, or None.

        An average of weights belongs to no epoch.
        """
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
            return "With no validation data, nothing shows whether it overfitted."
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

    def figure(self) -> Markup | None:
        """Return an SVG with a panel of training against validation for each metric, or None with fewer than
        two epochs.
        """
        found = dict.fromkeys(
            name.removeprefix("val_") for metrics in self.epochs.values() for name in metrics
        )
        names = [name for name in found if name not in ("lr", "learning_rate")]
        names = sorted(names, key=lambda name: name != "loss")[:_MOST_METRICS]
        if len(self.epochs) < 2 or not names:
            return None
        columns = min(2, len(names))
        rows = math.ceil(len(names) / columns)

        def draw(figure: Figure) -> None:
            """Lay out one panel for each metric, and the legend."""
            axes = figure.subplots(rows, columns, squeeze=False).ravel()
            for axis, name in zip(axes, names, strict=False):
                self._draw_metric(axis, name)
            for axis in axes[len(names) :]:
                axis.remove()
            figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)

        return svg(draw, 0.3 + 2.3 * rows)

    def _draw_metric(self, axis: Axes, name: str) -> None:
        """Plot one metric's training and validation curves, and mark the exported epoch."""
        trained = self.curve(name)
        held_out = self.curve(f"val_{name}")
        for label, colour, curve in (("training", BLUE, trained), ("validation", ORANGE, held_out)):
            if points := list(curve.items())[:: 1 + len(curve) // _MOST_POINTS]:
                marker = "o" if len(points) < 30 else None
                axis.plot(*zip(*points, strict=True), color=colour, label=label, marker=marker, ms=2.5)
        if self.exported:
            axis.axvline(
                self.exported, color=INK, lw=0.9, ls=(0, (3, 3)), label=f"exported: epoch {self.exported:,}"
            )
        values = [*trained.values(), *held_out.values()]
        if values and lower_is_better(name) and 0 < _LOG_SCALE_FROM * min(values) < max(values):
            # A training loss that falls towards zero would squeeze the validation curve flat.
            low = max(min(values), min(held_out.values(), default=0) / _ROOM_BELOW_VALIDATION)
            use_log_scale(axis, max(values) / low)
            axis.set_ylim(low / 1.15, max(values) * 1.15)
        axis.set(title=shortened(name, 40), xlabel="epoch")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axis.grid(axis="y")
