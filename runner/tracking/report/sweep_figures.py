"""The figures of a sweep's report: its leaders, its learning curves, and the effect of each varied key."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from macml.runner.records.ranking import Candidate, Ranking
from macml.runner.records.secrets import Secrets
from macml.runner.records.sweep_folder import learning_curve
from macml.runner.tracking.report.rendering import BLUE, GREY, ORANGE, shortened, svg, use_log_scale

Curves = list[tuple[Candidate, np.ndarray]]

_MOST_LEADERS = 16
_MOST_CURVES = 300
_MOST_POINTS = 100
_MOST_KEYS = 9
_MOST_VALUES = 8
_LONGEST_NAME = 160
_LABEL_WIDTH = 44
_WIDE_RANGE = 10


def leaders(ranking: Ranking) -> Markup | None:
    """Return an SVG of the best candidates' means and spreads, over a dot for each trial, or None with fewer
    than two scores.
    """
    scored = [candidate for candidate in ranking.candidates[:_MOST_LEADERS] if candidate.is_scored]
    if sum(len(candidate.scores) for candidate in scored) < 2:
        return None
    ahead = [scored[0], *ranking.tied_with_best()]
    hide = Secrets.of_overrides(ranking.sweep.overrides).hide
    # Leaders often differ only in their last key, so a name is wrapped and not cut.
    names = [textwrap.wrap(shortened(hide(one.name), _LONGEST_NAME), _LABEL_WIDTH) for one in scored]

    def draw(figure: Figure) -> None:
        """Draw a row for each leading candidate, highlighting those that are tied with the best."""
        axis = figure.subplots()
        for row, candidate in enumerate(scored):
            colour = BLUE if candidate in ahead else GREY
            scores = list(candidate.scores.values())
            if len(scores) > 1:
                axis.plot(scores, [row] * len(scores), "o", color=colour, alpha=0.35, ms=4, mew=0)
            axis.errorbar(candidate.mean, row, xerr=candidate.spread, fmt="o", color=colour, ms=5.5, mew=0)
        axis.set(
            title=f"{ranking.objective}, {'lower' if ranking.minimise else 'higher'} is better",
            yticks=range(len(scored)),
            yticklabels=["\n".join(lines) for lines in names],
            ylim=(len(scored) - 0.4, -0.6),
        )
        axis.set_xlim(_widened(*axis.get_xlim()))
        axis.locator_params(axis="x", nbins=5)
        axis.grid(axis="x")

    return svg(draw, 0.7 + (0.1 + 0.16 * max(map(len, names))) * len(scored))


def mean_curves(folder: Path, ranking: Ranking) -> Curves:
    """Return each candidate's learning curve, averaged over its folds and seeds as far as all of them got.

    A large sweep is sampled evenly by rank.
    """
    found = []
    for candidate in ranking.candidates[:: math.ceil(len(ranking.candidates) / _MOST_CURVES) or 1]:
        each = [learning_curve(folder / trial.folder, ranking.objective) for trial, _ in candidate.trials]
        mean = np.mean([curve[: min(map(len, each))] for curve in each], axis=0)
        if np.isfinite(mean).any():
            found.append((candidate, np.where(np.isfinite(mean), mean, np.nan)))
    return found


def learning_curves(ranking: Ranking, curves: Curves) -> Markup | None:
    """Return an SVG of every candidate's objective by epoch, or None if no curve has two points."""
    if not any(len(curve) > 1 for _, curve in curves):
        return None
    styles: dict[str, dict[str, Any]] = {
        "best": {"color": BLUE, "linewidth": 2.0, "zorder": 4},
        "finished": {"color": BLUE, "linewidth": 1.0, "alpha": 0.45, "zorder": 3},
        "pruned": {"color": GREY, "linewidth": 0.8, "marker": "x", "ms": 4.5, "mec": ORANGE, "mew": 1.2},
        "unfinished": {"color": GREY, "linewidth": 0.8, "marker": "o", "ms": 2.5},
    }

    def kind_of(candidate: Candidate) -> str:
        """Return the style of a candidate's curve: "best", "finished", "pruned" or "unfinished"."""
        if candidate is ranking.best:
            return "best"
        return candidate.status if candidate.status in styles else "unfinished"

    def draw(figure: Figure) -> None:
        """Plot each candidate's curve in its style, with a legend of the styles."""
        axis = figure.subplots()
        for candidate, curve in curves:
            at = np.unique(np.linspace(0, len(curve) - 1, _MOST_POINTS).round().astype(int))
            axis.plot(at + 1, curve[at], markevery=[len(at) - 1], **styles[kind_of(candidate)])
        kinds = [kind for kind in styles if any(kind_of(candidate) == kind for candidate, _ in curves)]
        handles = [Line2D([], [], **styles[kind]) for kind in kinds]
        axis.legend(handles, kinds, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=4, borderaxespad=0)
        axis.set(title=ranking.objective, xlabel="epoch")
        axis.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        _choose_y_scale(axis, ranking, np.concatenate([curve for _, curve in curves]))

    return svg(draw, 3.2)


def effects(ranking: Ranking, curves: Curves) -> tuple[str, Markup] | None:
    """Return a caption and an SVG of the objective against each varied key, or None if there is nothing to compare."""
    # In a pruned sweep, compare at the first pruning epoch: final scores exist only for the values that won.
    epoch = min((so_far[0] for one in ranking.candidates if (so_far := one.so_far)), default=None)
    points = [(one, one.mean) for one in ranking.candidates if one.is_scored]
    if epoch is not None:
        points = [
            (one, curve[epoch - 1]) for one, curve in curves if np.isfinite(curve[epoch - 1 : epoch]).any()
        ]
    keys = ranking.varied[:_MOST_KEYS]
    if len(points) < 2 or not keys:
        return None
    hide = Secrets.of_overrides(ranking.sweep.overrides).hide
    columns = min(3, len(keys))
    rows = math.ceil(len(keys) / columns)

    def draw(figure: Figure) -> None:
        """Draw one panel for each varied key, with the candidates' scores grouped by its value."""
        axes = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
        for axis, key in zip(axes, keys, strict=False):
            scores = defaultdict(list)
            for candidate, score in points:
                scores[hide(candidate.trials[0][0].overrides.get(key, "default"), key)].append(score)
            _draw_effect(axis, scores, 36 // columns)
            axis.set_title(shortened(key, 78 // columns))
            _choose_y_scale(axis, ranking, np.array([score for _, score in points]))
        for axis in axes[len(keys) :]:
            axis.remove()

    when = "at the end" if epoch is None else f"after epoch {epoch:,}, which every candidate ran to"
    return f"{ranking.objective} {when}. A dot is a candidate, and a bar is a median.", svg(draw, 2.1 * rows)


def _draw_effect(axis: Axes, scores: dict[str, list[float]], room: int) -> None:
    """Plot the scores at each value of one key as dots, with a bar at each median if the values are few."""
    try:
        numbers = {value: float(value) for value in scores}
    except ValueError:
        numbers = {}
    is_numeric = bool(numbers) and all(map(math.isfinite, numbers.values()))
    values = sorted(scores, key=numbers.__getitem__ if is_numeric else str)
    if is_numeric and len(values) > _MOST_VALUES:  # As a search draws them.
        places = [numbers[value] for value in values]
        if 0 < _WIDE_RANGE * places[0] < places[-1]:
            axis.set_xscale("log")
            axis.xaxis.set(minor_locator=NullLocator(), major_formatter="{x:g}")
    else:
        places = [float(place) for place in range(len(values))]
        labels = [f"{numbers[value]:.3g}" if is_numeric else shortened(value, 16) for value in values]
        axis.set_xticks(places, labels, rotation=0 if sum(map(len, labels)) <= 2 * room else 45)
        axis.set_xlim(-0.5, len(values) - 0.5)
        medians = [np.median(scores[value]) for value in values]
        axis.plot(places, medians, "_", color=BLUE, ms=18, mew=2, zorder=3)
    dots = [(place, score) for place, value in zip(places, values, strict=True) for score in scores[value]]
    axis.plot(*zip(*dots, strict=True), "o", color=GREY, alpha=0.55, ms=4, mew=0)


def _widened(low: float, high: float) -> tuple[float, float]:
    """Widen a range to at least a tenth of its values' size, so that a tiny difference looks tiny."""
    margin = max(0.0, abs(low + high) / 20 - (high - low)) / 2
    return low - margin, high + margin


def _choose_y_scale(axis: Axes, ranking: Ranking, scores: np.ndarray) -> None:
    """Give the y axis a log scale if losses span a wide range, since on a plain scale one hopeless loss would
    flatten all the others.

    Otherwise widen its limits.
    """
    low = np.nanmin(scores)
    high = np.nanmax(scores)
    if ranking.minimise and 0 < _WIDE_RANGE * low < high:
        use_log_scale(axis, high / low)
    else:
        axis.set_ylim(_widened(*axis.get_ylim()))
    axis.grid(axis="y")
