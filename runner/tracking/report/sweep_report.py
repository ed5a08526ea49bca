"""`report.html` for a sweep."""

from __future__ import annotations

import time
from pathlib import Path

from markupsafe import Markup
from matplotlib.figure import Figure

from macml.runner.records import file_names
from macml.runner.records.ranking import Ranking, faults_of, label
from macml.runner.records.secrets import Secrets
from macml.runner.tracking import sentences
from macml.runner.tracking.report.figures import BLUE, GREY, svg
from macml.runner.tracking.report.pages import write_page

_MOST_DRAWN = 16
_MOST_TROUBLES = 50
_LONGEST_LABEL = 44


def write_sweep_report(folder: Path, ranking: Ranking, status: str, rerun: str | None) -> None:
    sweep, hide = ranking.sweep, Secrets.of_overrides(ranking.sweep.overrides).hide
    troubled = [
        {"name": hide(label(trial, ranking.varied)), "folder": trial.folder, "summary": summary}
        | {"faults": faults_of(summary), "cause": hide(summary.cause)}
        for trial in sweep.trials
        if (summary := ranking.summaries.get(trial.folder)) and faults_of(summary)
    ]
    write_page(
        folder / file_names.REPORT,
        "sweep.html.jinja",
        name=hide(sentences.sweep_name(sweep)),
        status=status,
        began=time.strftime("%Y-%m-%d %H:%M", time.localtime(sweep.began)),
        told=hide(sentences.sweep_sentences(ranking)),
        figure=_figure(ranking) if ranking.best else None,
        ranking=ranking,
        score=sentences.score,
        hide=hide,
        rerun=rerun and hide(rerun),
        troubled=sorted(troubled, key=lambda item: not item["cause"])[:_MOST_TROUBLES],
    )


def _figure(ranking: Ranking) -> Markup:
    """Each candidate's mean and spread, over a dot for each of its trials."""
    scored = [candidate for candidate in ranking.candidates[:_MOST_DRAWN] if candidate.is_scored]
    leaders = [scored[0], *ranking.tied_with_best()]
    hide = Secrets.of_overrides(ranking.sweep.overrides).hide

    def draw(figure: Figure) -> None:
        axis = figure.subplots()
        for row, candidate in enumerate(scored):
            colour, scores = BLUE if candidate in leaders else GREY, list(candidate.scores.values())
            if len(scores) > 1:
                axis.plot(scores, [row] * len(scores), "o", color=colour, alpha=0.35, ms=4, mew=0)
            axis.errorbar(candidate.mean, row, xerr=candidate.spread, fmt="o", color=colour, ms=5.5, mew=0)
        names = [hide(candidate.name) for candidate in scored]
        axis.set(
            title=f"{ranking.objective}, {'lower' if ranking.minimise else 'higher'} is better",
            yticks=range(len(scored)),
            yticklabels=[n if len(n) <= _LONGEST_LABEL else f"{n[: _LONGEST_LABEL - 1]}…" for n in names],
            ylim=(len(scored) - 0.4, -0.6),
        )
        axis.locator_params(axis="x", nbins=5)
        axis.grid(axis="x")

    return svg(draw, 0.7 + 0.26 * len(scored))
