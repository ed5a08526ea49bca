"""The figures of a model's held-out answers. Each draws a bounded number of points, however many there are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from macml.runner.records.review import Timeline
from macml.runner.tracking.report.rendering import BLUE, GREY, INK, ORANGE, shortened, svg

MOST_COLUMNS = 20
_MOST_POINTS = 1000
_GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": (0, (3, 3))}
_DOTS: dict[str, Any] = {"color": BLUE, "marker": "o", "linestyle": "", "ms": 3, "mew": 0, "alpha": 0.5}


def _thinned(count: int) -> np.ndarray:
    """Return up to 1,000 evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, _MOST_POINTS)).astype(int)


def thresholds(roc: Sequence[np.ndarray], precision_recall: Sequence[np.ndarray], share: float) -> Markup:
    """Return SVGs of the ROC curve and of precision against recall. `share` is that of the positive class."""

    def draw_roc(figure: Figure) -> None:
        """Plot the ROC curve over the line of a random guess."""
        axis = figure.subplots()
        axis.plot([0, 1], [0, 1], **_GUIDE)
        _draw_rates(axis, *roc, drawstyle="default")
        axis.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")

    def draw_precision(figure: Figure) -> None:
        """Plot precision against recall over the line of a random guess."""
        axis = figure.subplots()
        axis.axhline(share, **_GUIDE)
        _draw_rates(axis, *precision_recall, drawstyle="steps-post")
        axis.set(title="Precision against recall", xlabel="recall", ylabel="precision")

    return svg(draw_roc, 2.8) + svg(draw_precision, 2.8)


def _draw_rates(axis: Axes, x: np.ndarray, y: np.ndarray, *, drawstyle: str) -> None:
    """Plot one rate against another, both from 0 to 1."""
    axis.plot(x[_thinned(len(x))], y[_thinned(len(x))], color=BLUE, drawstyle=drawstyle)
    axis.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.04))
    axis.grid()


def against_the_truth(truth: np.ndarray, predicted: np.ndarray) -> Markup:
    """Return SVGs of predicted against true values, and of their residuals."""
    # Evenly by the size of the residual, which keeps the worst in each direction.
    rows = np.argsort(predicted - truth)[_thinned(len(truth))]
    truth = truth[rows]
    predicted = predicted[rows]

    def draw_predictions(figure: Figure) -> None:
        """Plot the predictions against the truth."""
        axis = figure.subplots()
        ends = [min(truth.min(), predicted.min()), max(truth.max(), predicted.max())]
        axis.plot(ends, ends, **_GUIDE)
        axis.plot(truth, predicted, **_DOTS)
        axis.set(title="Predicted against true", xlabel="true", ylabel="predicted")
        axis.locator_params(nbins=4)
        axis.grid()

    def draw_residuals(figure: Figure) -> None:
        """Plot the residuals against the predictions."""
        axis = figure.subplots()
        axis.axhline(0, **_GUIDE)
        axis.plot(predicted, truth - predicted, **_DOTS)
        axis.set(title="Residuals", xlabel="predicted", ylabel="true minus predicted")
        axis.locator_params(nbins=4)
        axis.grid()

    return svg(draw_predictions, 2.8) + svg(draw_residuals, 2.8)


def forecast(timeline: Timeline, truth: np.ndarray, predicted: np.ndarray) -> Markup:
    """Return an SVG of the forecast and the true values over time."""
    times = np.array(timeline["times"])
    rows = slice(timeline["first"], timeline["first"] + len(times))

    def draw(figure: Figure) -> None:
        """Plot the true values and the forecast against their times."""
        axis = figure.subplots()
        x = (times * 1000).astype("datetime64[ms]") if timeline["are_dates"] else times
        axis.plot(x, truth[rows], color=INK, linewidth=1, label="true")
        axis.plot(x, predicted[rows], color=ORANGE, label="forecast")
        if timeline["are_dates"]:
            locator = dates.AutoDateLocator(minticks=3, maxticks=6)
            axis.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        axis.set(title="The forecast over time", xlabel="time")
        figure.legend(loc="outside lower center", ncols=2)
        axis.grid(axis="y")

    return svg(draw, 2.5)


def importance(columns: Sequence[tuple[str, float, float]]) -> Markup:
    """Return an SVG bar chart of the most important columns, each given as its name, mean and spread."""
    names, means, spreads = zip(*columns[:MOST_COLUMNS], strict=True)

    def draw(figure: Figure) -> None:
        """Draw a horizontal bar with its error for each column."""
        axis = figure.subplots()
        axis.barh(
            range(len(names)), means, 0.65, xerr=spreads, color=BLUE, error_kw={"ecolor": INK, "lw": 0.9}
        )
        axis.set_yticks(range(len(names)), [shortened(name, 20) for name in names])
        axis.set_ylim(len(names) - 0.4, -0.6)
        axis.set_xlabel("change in the score")
        axis.locator_params(axis="x", nbins=3)
        axis.grid(axis="x")

    return svg(draw, 0.7 + 0.2 * len(names))
