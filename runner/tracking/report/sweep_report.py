"""`report.html` for a sweep."""

from __future__ import annotations

import time
from pathlib import Path

from macml.runner.records import file_names
from macml.runner.records.ranking import Ranking, faults_of, label
from macml.runner.records.secrets import Secrets
from macml.runner.tracking import sentences
from macml.runner.tracking.report import sweep_figures
from macml.runner.tracking.report.rendering import write_page

_MOST_TROUBLES = 50


def write_sweep_report(folder: Path, ranking: Ranking, status: str, rerun: str | None) -> None:
    """Write a sweep's `report.html`: its ranking, its figures and the trials that met faults."""
    sweep = ranking.sweep
    hide = Secrets.of_overrides(ranking.sweep.overrides).hide
    troubled = [
        {"name": hide(label(trial, ranking.varied)), "folder": trial.folder, "summary": summary}
        | {"faults": faults_of(summary), "cause": hide(summary.cause)}
        for trial in sweep.trials
        if (summary := ranking.summaries.get(trial.folder)) and faults_of(summary)
    ]
    curves = sweep_figures.mean_curves(folder, ranking)
    write_page(
        folder / file_names.REPORT,
        "sweep.html.jinja",
        name=hide(sentences.sweep_name(sweep)),
        status=status,
        began=time.strftime("%Y-%m-%d %H:%M", time.localtime(sweep.began)),
        told=hide(sentences.sweep_sentences(ranking)),
        winner=ranking.winner and f"{folder.name}/{ranking.winner.folder}",
        figure=sweep_figures.leaders(ranking),
        curves=sweep_figures.learning_curves(ranking, curves),
        effects=sweep_figures.effects(ranking, curves),
        ranking=ranking,
        score=sentences.score,
        hide=hide,
        rerun=rerun and hide(rerun),
        troubled=sorted(troubled, key=lambda item: not item["cause"])[:_MOST_TROUBLES],
    )
