"""The figures of a sweep's report: its leaders, its learning curves, and the effect of each varied key."""

from __future__ import annotations

import functools
import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from macml.runner.number_text import format_number
from macml.runner.records.ranking import Candidate, Ranking
from macml.runner.records.secrets import Secrets
from macml.runner.records.sweep_folder import learning_curve
from macml.runner.tracking.report.rendering import (
    BLUE,
    CSS_VARIABLES,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    TEAL,
    shortened,
    svg,
    use_log_scale,
)

Curves = list[tuple[Candidate, np.ndarray]]

_MOST_LEADERS = 16
_MOST_CURVES = 300
_MOST_POINTS = 100
_MOST_KEYS = 9
_MOST_VALUES = 8
_LONGEST_NAME = 160
_LABEL_WIDTH = 44
_COLOURS = (BLUE, ORANGE, GREEN, RED, PURPLE, TEAL)
_MOST_NAMED_CURVES = 2 * len(_COLOURS)
_WIDE_RANGE = 10


def leaders(ranking: Ranking) -> Markup | None:
    """Return an SVG of the best candidates' means and margins, over a dot for each trial, or None with fewer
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
            gap = ranking.gap_to_best(candidate)
            margin = gap.margin if gap and gap.measure == ranking.objective else None
            axis.errorbar(candidate.mean, row, xerr=margin, fmt="o", color=colour, ms=5.5, mew=0)
            axis.text(0, row - 0.18, "\n".join(names[row]), va="bottom", transform=axis.get_yaxis_transform())
        axis.axvline(scored[0].mean, color=BLUE, lw=0.9, ls=(0, (3, 3)), alpha=0.5)
        axis.set(
            xlabel=f"{shortened(ranking.objective, 26)}, {'lower' if ranking.minimise else 'higher'} is better",
            yticks=[],
            ylim=(len(scored) - 0.6, -0.9),
        )
        axis.set_xlim(_widened(*axis.get_xlim()))
        axis.locator_params(axis="x", nbins=4)
        axis.grid(axis="x")

    return svg(draw, 0.7 + (0.24 + 0.16 * max(map(len, names))) * len(scored))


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


def learning_curves(ranking: Ranking, curves: Curves) -> tuple[Markup, list[dict[str, Any]]] | None:
    """Return an SVG of every candidate's objective by epoch and its legend, or None if no curve has two points.

    Each leading candidate has a line of its own, in a colour that is solid or dashed. The rest are grey.
    """
    if not any(len(curve) > 1 for _, curve in curves):
        return None
    styles: list[dict[str, Any]] = []
    legend = []
    for place, (candidate, _) in enumerate(curves):
        if place >= _MOST_NAMED_CURVES:
            styles.append({"color": GREY, "linewidth": 0.7, "alpha": 0.6, "zorder": 2})
            continue
        colour = _COLOURS[place % len(_COLOURS)]
        line = "solid" if place < len(_COLOURS) else "dashed"
        styles.append({"color": colour, "linestyle": line, "linewidth": 1.3 if place else 2.2, "zorder": 3})
        legend.append({"candidate": candidate, "colour": CSS_VARIABLES[colour], "line": line})

    def draw(figure: Figure) -> None:
        """Plot each candidate's curve in its style, with a cross where it was pruned."""
        axis = figure.subplots()
        for (candidate, curve), style in zip(curves, styles, strict=True):
            at = np.unique(np.linspace(0, len(curve) - 1, _MOST_POINTS).round().astype(int))
            marker = "x" if candidate.status == "pruned" else "."
            axis.plot(at + 1, curve[at], marker=marker, markevery=[len(at) - 1], ms=5, **style)
        axis.set(title=shortened(ranking.objective, 32), xlabel="epoch")
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _choose_y_scale(axis, ranking, np.concatenate([curve for _, curve in curves]))

    return svg(draw, 3.0), legend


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

    def draw(key: str, figure: Figure) -> None:
        """Draw the candidates' scores, grouped by their value of one key."""
        axis = figure.subplots()
        scores = defaultdict(list)
        for candidate, score in points:
            scores[hide(candidate.trials[0][0].overrides.get(key, "default"), key)].append(score)
        _draw_effect(axis, scores, 14)
        axis.set(title=shortened(ranking.objective, 32), xlabel=shortened(key, 36))
        _choose_y_scale(axis, ranking, np.array([score for _, score in points]))

    when = "at the end" if epoch is None else f"after epoch {epoch:,}, which every candidate ran to"
    charts = Markup().join(svg(functools.partial(draw, key), 2.3) for key in keys)
    return f"{ranking.objective} {when}. A dot is a candidate, and a bar is a median.", charts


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
            axis.xaxis.set(minor_locator=NullLocator())
    else:
        places = [float(place) for place in range(len(values))]
        labels = [
            format_number(numbers[value], digits=3) if is_numeric else shortened(value, 16)
            for value in values
        ]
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
        use_log_scale(axis, low, high)
    else:
        axis.set_ylim(_widened(*axis.get_ylim()))
    axis.grid(axis="y")
