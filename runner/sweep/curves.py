"""Reads from the trials' folders what pruning decides by."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from pathlib import Path

from macml.runner.errors import BadInput
from macml.runner.policy.pruning import Candidate, Curve
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import stored_job
from macml.runner.records.sweep_folder import learning_curve


def curves_of(
    ranking: Ranking, digests: Iterable[str], folder: Path, retried: Collection[str]
) -> list[Candidate]:
    """The trials in `retried` get another try if they have failed."""
    return [
        [
            _curve(ranking, folder, trial.folder, trial.folder in retried)
            for trial, _ in ranking.by_digest[digest].trials
        ]
        for digest in dict.fromkeys(digests)
    ]


def _curve(ranking: Ranking, folder: Path, name: str, is_retried: bool) -> Curve:
    try:
        train = stored_job(folder / name).arguments["train"]
    except BadInput:  # A damaged job costs only its own candidate.
        return Curve(name, 1, failed=True)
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
