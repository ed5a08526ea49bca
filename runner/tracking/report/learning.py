"""A fit call's learning curves: a chart of training against validation for each metric."""

from __future__ import annotations

import functools

from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from macml.runner.records.metric_names import lower_is_better
from macml.runner.tracking.epochs import Learning
from macml.runner.tracking.report.rendering import BLUE, INK, ORANGE, shortened, svg, use_log_scale

MOST_CHARTS = 8
_MOST_POINTS = 1000
_LOG_SCALE_FROM = 4


def learning_charts(learning: Learning, most: int = MOST_CHARTS) -> Markup:
    """Return an SVG chart for each of the first `most` metrics, or nothing with fewer than two epochs."""
    if len(learning.epochs) < 2:
        return Markup()
    found = dict.fromkeys(
        name.removeprefix("val_") for metrics in learning.epochs.values() for name in metrics
    )
    names = [name for name in found if name not in ("lr", "learning_rate")]
    names = sorted(names, key=lambda name: name != "loss")[:most]
    return Markup().join(svg(functools.partial(_draw_metric, learning, name), 2.6) for name in names)


def _draw_metric(learning: Learning, name: str, figure: Figure) -> None:
    """Plot one metric's whole training and validation curves, and mark the exported epoch."""
    axis = figure.subplots()
    trained = learning.curve(name)
    held_out = learning.curve(f"val_{name}")
    for label, colour, curve in (("training", BLUE, trained), ("validation", ORANGE, held_out)):
        points = list(curve.items())
        if points := points[:-1][:: 1 + len(curve) // _MOST_POINTS] + points[-1:]:
            marker = "o" if len(points) < 30 else None
            axis.plot(*zip(*points, strict=True), color=colour, label=label, marker=marker, ms=2.5)
    if exported := learning.exported:
        axis.axvline(exported, color=INK, lw=0.9, ls=(0, (3, 3)), label=f"exported: epoch {exported:,}")
    axis.set(title=shortened(name, 32), xlabel="epoch")
    values = [*trained.values(), *held_out.values()]
    if values and lower_is_better(name) and 0 < _LOG_SCALE_FROM * min(values) < max(values):
        use_log_scale(axis, min(values), max(values))
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axis.grid(axis="y")
    if values:
        figure.legend(
            loc="outside lower center", ncols=3, handlelength=1.1, handletextpad=0.4, columnspacing=0.8
        )
