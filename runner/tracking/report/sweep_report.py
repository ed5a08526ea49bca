"""`report.html` for a sweep."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from macml.callbacks.events import Tracked
from macml.runner.records import file_names
from macml.runner.records.ranking import Candidate, Ranking, faults_of, label
from macml.runner.records.run_folder import our_file
from macml.runner.records.secrets import Secrets
from macml.runner.tracking import sentences
from macml.runner.tracking.mlflow.locations import trials_link
from macml.runner.tracking.report import sweep_figures
from macml.runner.tracking.report.rendering import write_page

_MOST_TROUBLES = 50
_MOST_OTHER_METRICS = 12


def write_sweep_report(
    folder: Path, ranking: Ranking, status: str, rerun: str | None, tracked: Tracked | None = None
) -> None:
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
    others = [name for name in ranking.metric_names if name != ranking.objective]
    other_metrics = sorted(others, key=lambda name: not name.startswith(("val_", "test_")))[
        :_MOST_OTHER_METRICS
    ]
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
        other_metrics=other_metrics,
        rows=[_describe_candidate(folder, one, other_metrics) for one in ranking.candidates],
        baselines=_baselines_of_the_best(ranking),
        written=time.strftime("%H:%M:%S") if status == "running" else "",
        mlflow_link=tracked and trials_link(tracked, ranking),
        score=sentences.score,
        hide=hide,
        rerun=rerun and hide(rerun),
        troubled=sorted(troubled, key=lambda item: not item["cause"])[:_MOST_TROUBLES],
    )


def _describe_candidate(folder: Path, candidate: Candidate, metric_names: list[str]) -> dict[str, Any]:
    """Return a candidate's row of the ranking: its mean of each other metric, and a link to each trial's report."""
    finished = [summary.metrics for _, summary in candidate.trials if summary and candidate.is_scored]
    means = [
        statistics.mean(one[name] for one in finished)
        if finished and all(name in one for one in finished)
        else None
        for name in metric_names
    ]
    links = {}
    for trial, summary in candidate.trials:
        report = our_file(folder / trial.folder, file_names.REPORT)
        links[trial.folder] = quote(f"{trial.folder}/{report.name}") if summary and report.exists() else None
    return {"candidate": candidate, "means": means, "links": links}


def _baselines_of_the_best(ranking: Ranking) -> dict[str, Any] | None:
    """Return a metric with the best candidate's and each baseline's mean score in it, or None without baselines."""
    trials = ranking.best.trials if ranking.best else []
    records: list[Any] = [summary.baselines for _, summary in trials if summary and summary.baselines]
    if not records:
        return None
    scores = {"the best candidate": statistics.mean(record["model"] for record in records)}
    for kind in ("linear", "trivial"):
        if all(kind in record for record in records):
            scores[records[0][kind]["name"]] = statistics.mean(record[kind]["score"] for record in records)
    return {"metric": records[0]["metric"], "scores": scores}
