"""The figures of a model's held-out answers. Each draws a bounded number of points, however many there are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import dates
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
    """Return an SVG of the ROC curve beside precision against recall. `share` is that of the positive class."""

    def draw(figure: Figure) -> None:
        """Plot both curves, each over the line of a random guess."""
        left, right = figure.subplots(1, 2)
        left.plot([0, 1], [0, 1], **_GUIDE)
        right.axhline(share, **_GUIDE)
        for axis, (x, y), style in ((left, roc, "default"), (right, precision_recall, "steps-post")):
            axis.plot(x[_thinned(len(x))], y[_thinned(len(x))], color=BLUE, drawstyle=style)
            axis.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.04))
            axis.grid()
        left.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
        right.set(title="Precision against recall", xlabel="recall", ylabel="precision")

    return svg(draw, 2.7)


def against_the_truth(truth: np.ndarray, predicted: np.ndarray) -> Markup:
    """Return an SVG of predicted against true values, beside their residuals."""
    # Evenly by the size of the residual, which keeps the worst in each direction.
    rows = np.argsort(predicted - truth)[_thinned(len(truth))]
    truth = truth[rows]
    predicted = predicted[rows]

    def draw(figure: Figure) -> None:
        """Plot the predictions against the truth on the left, and the residuals on the right."""
        left, right = figure.subplots(1, 2)
        ends = [min(truth.min(), predicted.min()), max(truth.max(), predicted.max())]
        left.plot(ends, ends, **_GUIDE)
        left.plot(truth, predicted, **_DOTS)
        left.set(title="Predicted against true", xlabel="true", ylabel="predicted")
        right.axhline(0, **_GUIDE)
        right.plot(predicted, truth - predicted, **_DOTS)
        right.set(title="Residuals", xlabel="predicted", ylabel="true minus predicted")
        for axis in (left, right):
            axis.locator_params(nbins=5)
            axis.grid()

    return svg(draw, 2.8)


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
            locator = dates.AutoDateLocator(minticks=3, maxticks=8)
            axis.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        axis.set_title("The forecast over time")
        axis.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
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
        axis.set_yticks(range(len(names)), [shortened(name, 32) for name in names])
        axis.set_ylim(len(names) - 0.4, -0.6)
        axis.grid(axis="x")

    return svg(draw, 0.5 + 0.22 * len(names))
