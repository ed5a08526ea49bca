"""Reads from the trials' folders what pruning decides by."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from macml.callbacks.events import FitStarted
from macml.runner.errors import BadInput
from macml.runner.policy.pruning import Candidate, Curve
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import read_events, stored_job
from macml.runner.records.sweep_folder import learning_curve


def curves_of(
    ranking: Ranking, digests: Iterable[str], folder: Path, retried: Collection[str]
) -> list[Candidate]:
    """Return the learning curves of each candidate's trials. Those in `retried` do not count as failed."""
    planned = _planned_by_scripts(ranking, folder) if ranking.sweep.script else {}
    return [
        [
            _curve(ranking, folder, trial.folder, trial.folder in retried, planned)
            for trial, _ in ranking.by_digest[digest].trials
        ]
        for digest in dict.fromkeys(digests)
    ]


def _planned_by_scripts(ranking: Ranking, folder: Path) -> dict[str, FitStarted]:
    """Return how each trial's fit call began. One that has not begun is taken to be like the longest."""
    events = ((name, event) for name in ranking.summaries for event in read_events(folder / name))
    known = {name: event for name, event in events if isinstance(event, FitStarted)}
    longest = max(known.values(), key=lambda fit: fit.epochs, default=FitStarted(0, 0, None, 1, None, None))
    return {trial.folder: longest for trial in ranking.sweep.trials} | known


def _curve(
    ranking: Ranking, folder: Path, name: str, is_retried: bool, planned: Mapping[str, FitStarted]
) -> Curve:
    """Return one trial's learning curve, with signs such that lower is better."""
    try:
        train = stored_job(folder / name).arguments.get("train")
    except BadInput:  # A damaged job costs only its own candidate.
        return Curve(name, 1, failed=True)
    if train is None:
        train = {"epochs": planned[name].epochs, "keep": "best" if planned[name].keeps_best else "last"}
    status = ranking.summaries[name].status if name in ranking.summaries else None
    sign = 1 if ranking.minimise else -1
    return Curve(
        name,
        train["epochs"],
        [sign * score for score in learning_curve(folder / name, ranking.objective)],
        keeps_best=train["keep"] == "best",
        finished=status == "finished",
        failed=status == "failed" and not is_retried,
    )
