"""The timeline of the attempts at one fit call, over the curves of loss, step time and memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from macml.runner.tracking.report.rendering import BLUE, GREY, ORANGE, RED, svg

Series = Mapping[str, Sequence[tuple[int, float]]]

# Title, scale, and each curve's name and colour.
_PANELS = (
    ("Loss", 1, {"loss": BLUE, "val_loss": ORANGE}),
    ("Step time, ms", 1000, {"step_seconds": GREY}),
    ("Memory, MB", 1, {"memory": GREY}),
)
_LANES = {"gpu": (1, BLUE), "cpu": (0, GREY)}
_MOST_NUMBERED_FAULTS = 12


class Stretch(NamedTuple):
    """The steps that one attempt made in one fit call."""

    number: int
    device: str
    first_step: int
    last_step: int
    has_fault: bool


def run_figure(attempts: Sequence[Stretch], series: Series) -> Markup:
    """Return an SVG of a fit call's attempts on each device, over its curves of loss, step time and memory."""
    panels = [panel for panel in _PANELS if any(series.get(name) for name in panel[2])]
    heights = [0.9, *(2.0 if title == "Loss" else 1.05 for title, _, _ in panels)]

    def draw(figure: Figure) -> None:
        """Draw the attempts and each panel of curves over one axis of steps, with a line at each fault."""
        axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        _draw_attempts(axes[0], attempts)
        for axis, (title, scale, colours) in zip(axes[1:], panels, strict=True):
            _draw_curves(
                axis, title, {name: series[name] for name in colours if series.get(name)}, scale, colours
            )
        for step in {attempt.last_step for attempt in attempts if attempt.has_fault}:
            for axis in axes:
                axis.axvline(step, color=RED, linewidth=0.8, linestyle=(0, (3, 3)))
        last = max(1, *(attempt.last_step for attempt in attempts))
        axes[-1].set(xlabel="step", xlim=(-0.02 * last, 1.02 * last))
        axes[-1].xaxis.set(
            major_locator=MaxNLocator(4, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}")
        )

    return svg(draw, sum(heights) + 0.4)


def _draw_attempts(axis: Axes, attempts: Sequence[Stretch]) -> None:
    """Draw each attempt as a bar over its steps in the lane of its device, and number those that met a fault."""
    numbers: dict[int, list[str]] = {}
    for attempt in attempts:
        lane, colour = _LANES[attempt.device]
        axis.barh(
            lane, attempt.last_step - attempt.first_step, 0.6, attempt.first_step, color=colour, alpha=0.75
        )
        if attempt.has_fault and attempt.number <= _MOST_NUMBERED_FAULTS:
            numbers.setdefault(attempt.last_step, []).append(str(attempt.number))
    for step, labels in numbers.items():
        axis.annotate(
            ", ".join(labels), (step, 1.55), (3, 0), textcoords="offset points", color=RED, weight="bold"
        )
    if any(
        after.first_step < before.last_step and after.device == before.device
        for before, after in pairwise(attempts)
    ):
        axis.set_title("darker: done twice", loc="right", weight="normal")
    axis.set(title="Attempts", yticks=[0, 1], yticklabels=["CPU", "GPU"], ylim=(-0.6, 2.3))


def _draw_curves(axis: Axes, title: str, curves: Series, scale: float, colours: Mapping[str, str]) -> None:
    """Plot some curves against the step in one panel, with their values multiplied by `scale`."""
    for name, points in curves.items():
        steps, values = zip(*points, strict=True)
        marker = "o" if len(points) < 30 else None
        axis.plot(
            steps, [scale * value for value in values], color=colours[name], label=name, marker=marker, ms=2.5
        )
    axis.set_title(title)
    axis.grid(axis="y")
    axis.set_ylim(bottom=min(0.0, axis.dataLim.y0), top=axis.get_ylim()[1] * 1.15)
    axis.yaxis.set_major_locator(MaxNLocator(4))
    if len(curves) > 1:
        axis.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=2, borderaxespad=0, handlelength=1)
