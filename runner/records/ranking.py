"""A sweep's trials, gathered into candidates and ranked.

A candidate is one point of the grid. It has one trial, or one for each fold and seed.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from macml.configs.supervision import Mlflow
from macml.runner.records.metric_names import lower_is_better, without_split
from macml.runner.summary import Summary

FAILURES_TO_GIVE_UP = 3
HALTED = ("paused", "pruned")
"""The statuses of a trial that rests at the end of an epoch, with that epoch's scores."""
_TIE_LEVEL = 0.05
_NEGLIGIBLE = 0.5
"""In standard errors of the leader's own score."""
_MOST_COMPARED_BY_EXAMPLE = 15


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    folder: str
    """The name of its folder, inside the sweep's."""
    overrides: dict[str, str]
    """The overrides that tell its candidate from the others."""
    digest: str
    """A hash of the candidate's resolved config, by which it is known under other overrides too."""
    fold: int | None = None
    seed: int | None = None
    refit: bool = False


@dataclass
class Sweep:
    """What `sweep.json` holds."""

    key: str
    name: str
    began: float
    directory: str
    flags: dict[str, str | None]
    """Hydra's `config_name`, `config_dir` and `config_path`."""
    overrides: list[str]
    objective: str | None = None
    direction: str = "auto"
    mlflow: Mlflow = field(default_factory=Mlflow)
    trials: list[Trial] = field(default_factory=list)
    declared: bool = False
    """An experiment file makes it a sweep, so a single run must say `hydra.mode=RUN`."""
    script: dict[str, Any] | None = None
    """For `macml-run --sweep`: its `command`, whether that `is_module`, its `path` and a digest of its `code`."""

    @property
    def varied(self) -> list[str]:
        """Return the keys whose values differ between trials."""
        keys = dict.fromkeys(key for trial in self.trials for key in trial.overrides)
        return [key for key in keys if len({trial.overrides.get(key) for trial in self.trials}) > 1]


def label(trial: Trial, varied: Sequence[str], *, whole: bool = True) -> str:
    """Name a trial by the values of the varied keys and, if `whole`, also by its fold, its seed and whether
    it is the refit.
    """
    leaves = [key.rpartition(".")[2] for key in varied]
    parts = [
        f"{leaf if leaves.count(leaf) == 1 else key}={trial.overrides[key]}"
        for key, leaf in zip(varied, leaves, strict=True)
        if key in trial.overrides
    ]
    if whole:
        repeat = {"fold": trial.fold, "seed": trial.seed}
        parts += [f"{name}={value}" for name, value in repeat.items() if value is not None]
        if trial.refit:
            parts.append("refit")
    return " ".join(parts) or "as configured"


@dataclass(frozen=True)
class Candidate:
    """One point of the grid, with its trials and how each ended."""

    name: str
    trials: list[tuple[Trial, Summary | None]]
    objective: str

    @property
    def scores(self) -> dict[tuple[int | None, int | None], float]:
        """Return the objective of each trial that finished with a finite one, by fold and seed."""
        return {
            (trial.fold, trial.seed): score
            for trial, summary in self.trials
            if summary is not None
            and summary.status == "finished"
            and math.isfinite(score := summary.metrics.get(self.objective, math.nan))
        }

    @property
    def is_scored(self) -> bool:
        """Return whether every trial has a score.

        A mean over the folds that happened to finish would flatter the candidate.
        """
        return len(self.scores) == len(self.trials)

    @property
    def mean(self) -> float:
        """Return the mean score of the trials, or NaN unless all have one."""
        return statistics.fmean(self.scores.values()) if self.is_scored else math.nan

    @property
    def spread(self) -> float | None:
        """Return the standard deviation of the trials' scores, or None unless there are several and all have one."""
        return statistics.stdev(self.scores.values()) if self.is_scored and len(self.trials) > 1 else None

    @property
    def so_far(self) -> tuple[int, float] | None:
        """For a paused or pruned candidate, return the epoch at which it halted and its mean score there, or else None.

        A fold that stopped early counts as it ended.
        """
        halted = {summary.epochs for _, summary in self.trials if summary and summary.status in HALTED}
        scores = [
            summary.metrics.get(self.objective, math.nan)
            for _, summary in self.trials
            if summary and summary.status in (*HALTED, "finished")
        ]
        is_whole = len(halted) == 1 and len(scores) == len(self.trials) and all(map(math.isfinite, scores))
        return (halted.pop(), statistics.fmean(scores)) if is_whole else None

    @property
    def status(self) -> str:
        """Return the worst status among the candidate's trials."""
        statuses = {status_of(summary, self.objective) for _, summary in self.trials}
        worst_first = ("diverged", "failed", "interrupted", "not run", *HALTED, "finished")
        return next(status for status in worst_first if status in statuses)

    @property
    def devices(self) -> str:
        """Return the devices on which the trials ended, such as "GPU+CPU"."""
        ended = (summary.attempts[-1]["device"] for _, summary in self.trials if summary and summary.attempts)
        return "+".join(sorted(set(ended), reverse=True)).upper()

    @property
    def faults(self) -> list[str]:
        """Return the different kinds of fault that the trials met."""
        return list(dict.fromkeys(kind for _, summary in self.trials for kind in faults_of(summary)))


@dataclass(frozen=True)
class ScoreGap:
    """How far a candidate lies from the best one. They are tied if `size` is below `margin`."""

    size: float
    margin: float
    """The largest gap that chance alone could give."""
    measure: str
    """What both are measured in, which is usually the objective."""
    count: int
    unit: str
    """What the two were compared on, `count` times: "trial" or "validation example"."""


def faults_of(summary: Summary | None) -> list[str]:
    """Return the kind of each fault that ended an attempt of a run, in order."""
    return [attempt["fault"]["kind"] for attempt in summary.attempts if attempt["fault"]] if summary else []


def status_of(summary: Summary | None, objective: str) -> str:
    """Return a trial's status for the ranking, which may also be "not run" or "diverged"."""
    if summary is None:
        return "not run"
    if summary.diverged or not math.isfinite(summary.metrics.get(objective, 0.0)):
        return "diverged"
    return "interrupted" if summary.status == "running" else summary.status


class Ranking:
    """A sweep's candidates, sorted by their objective with the best first."""

    def __init__(self, sweep: Sweep, summaries: Mapping[str, Summary]) -> None:
        """Settle the objective and its direction, group the trials into candidates, and sort them."""
        summaries = {name: _with_variable(one, sweep.objective) for name, one in summaries.items()}
        self.sweep = sweep
        self.summaries = summaries
        self.varied = sweep.varied
        scored = [summary for summary in summaries.values() if summary.status == "finished"]
        scored = scored or [summary for summary in summaries.values() if summary.status in HALTED]
        self.metric_names = list(dict.fromkeys(name for summary in scored for name in summary.metrics))
        self.objective = sweep.objective or ""
        self.objective_is_unknown = bool(sweep.objective and self.metric_names) and (
            sweep.objective not in self.metric_names
        )
        if not sweep.objective or self.objective_is_unknown:
            self.objective = (
                "loss" if self.metric_names and "val_loss" not in self.metric_names else "val_loss"
            )
        if sweep.direction == "auto" or self.objective_is_unknown:
            self.minimise = _improves_downwards(self.objective, summaries.values())
        else:
            self.minimise = sweep.direction == "min"
        grouped: dict[str, list[tuple[Trial, Summary | None]]] = {}
        for trial in sweep.trials:
            if not trial.refit:
                grouped.setdefault(trial.digest, []).append((trial, summaries.get(trial.folder)))
        self.by_digest = {
            digest: Candidate(label(trials[0][0], self.varied, whole=False), trials, self.objective)
            for digest, trials in grouped.items()
        }
        self.candidates = sorted(self.by_digest.values(), key=self._sort_key)

    def _sort_key(self, candidate: Candidate) -> tuple[int, int, float]:
        """Return a candidate's sort key: scored ones by score, then halted ones by how far they came, then the rest."""
        sign = 1 if self.minimise else -1
        if candidate.is_scored:
            return 0, 0, sign * candidate.mean
        if (so_far := candidate.so_far) is not None:
            return 1, -so_far[0], sign * so_far[1]
        return 3 if candidate.status == "diverged" else 2, 0, 0.0

    @property
    def best(self) -> Candidate | None:
        """Return the candidate with the best score, or None if none is fully scored."""
        return self.candidates[0] if self.candidates and self.candidates[0].is_scored else None

    @property
    def refit(self) -> tuple[Trial, Summary | None] | None:
        """Return the trial that trains the best candidate once more, with its summary, or None if there is none."""
        digest = self.best and self.best.trials[0][0].digest
        found = (trial for trial in self.sweep.trials if trial.refit and trial.digest == digest)
        return next(((trial, self.summaries.get(trial.folder)) for trial in found), None)

    @property
    def winner(self) -> Trial | None:
        """Return the trial whose model to use: the refitted one, or else the best of the best candidate."""
        trial, summary = self.refit or (None, None)
        if trial and summary and summary.status == "finished":
            return trial
        if (best := self.best) is None:
            return None
        pick = min if self.minimise else max
        return pick((trial for trial, _ in best.trials), key=lambda one: best.scores[one.fold, one.seed])

    @property
    def statuses(self) -> list[str]:
        """Return the status of each trial, in the sweep's order."""
        return [status_of(self.summaries.get(trial.folder), self.objective) for trial in self.sweep.trials]

    @property
    def has_work_left(self) -> bool:
        """Return whether any trial is interrupted, paused or not yet run."""
        return not {"interrupted", "not run", "paused"}.isdisjoint(self.statuses)

    @property
    def without_effect(self) -> list[str]:
        """Return the varied keys whose values all gave one score, whatever the other keys were."""
        found = []
        for key in self.varied:
            scores: dict[str, list[float]] = {}
            for candidate in filter(lambda one: one.is_scored, self.candidates):
                others = sorted((candidate.trials[0][0].overrides | {key: ""}).items())
                scores.setdefault(str(others), []).append(candidate.mean)
            compared = [set(means) for means in scores.values() if len(means) > 1]
            if compared and all(len(means) == 1 for means in compared):
                found.append(key)
        return found

    def tied_with_best(self) -> list[Candidate]:
        """Return the candidates that a paired t-test cannot tell from the leader: over folds and seeds, or
        else over examples.
        """
        best = self.best
        others = [other for other in self.candidates[1:] if best and other.is_scored]
        return [other for other in others if self._is_tied(other)]

    def _is_tied(self, other: Candidate) -> bool:
        """Return whether a scored candidate has the best one's score, or lies within the noise of it."""
        gap = self.gap_to_best(other)
        return other.mean == self.candidates[0].mean or (gap is not None and gap.size < gap.margin)

    def gap_to_best(self, other: Candidate) -> ScoreGap | None:
        """Return how far a candidate lies from the best and how far chance could put it, or None if that is unknown."""
        return self._gaps.get(other.trials[0][0].digest)

    @functools.cached_property
    def _gaps(self) -> dict[str, ScoreGap | None]:
        """Compare each scored candidate with the best, once, and return the gaps by the candidates' digests."""
        if (best := self.best) is None:
            return {}
        others = [other for other in self.candidates[1:] if other.is_scored]
        gaps = _gaps_by_trial(best, others) if len(best.trials) > 1 else _gaps_by_example(best, others)
        return {other.trials[0][0].digest: gap for other, gap in zip(others, gaps, strict=True)}


def _improves_downwards(objective: str, summaries: Iterable[Summary]) -> bool:
    """Return whether lower is better, as the trials' own metric says, or else as the name suggests."""
    for summary in summaries:
        if direction := summary.directions.get(without_split(objective)):
            return direction == "min"
    return lower_is_better(objective)


def _with_variable(summary: Summary, objective: str | None) -> Summary:
    """Return the summary with the script's variable named `objective` standing in for a metric that it does not have."""
    if objective is None or objective not in summary.variables:
        return summary
    return replace(summary, metrics={objective: summary.variables[objective]} | summary.metrics)


def _gaps_by_trial(best: Candidate, others: list[Candidate]) -> Iterator[ScoreGap | None]:
    """Yield each other candidate's gap to the best over the same folds and seeds."""
    for other in others:
        pairs = [score - other.scores[key] for key, score in best.scores.items() if key in other.scores]
        if len(pairs) < 2:
            yield None
        else:
            yield ScoreGap(abs(statistics.fmean(pairs)), _margin(pairs), best.objective, len(pairs), "trial")


def _gaps_by_example(best: Candidate, others: list[Candidate]) -> Iterator[ScoreGap | None]:
    """Yield each other candidate's gap to the best over the validation examples.

    It is None for one that was judged on other examples, or lies too far down to be worth reading.
    """
    from macml.runner.records.answers import read_answers

    def answers_of(candidate: Candidate) -> Any:
        """Read the validation answers of a candidate's first trial, or return None."""
        summary = candidate.trials[0][1]
        return summary and read_answers(Path(summary.folder))

    ours = answers_of(best) if others and best.objective.startswith("val_") else None
    for place, other in enumerate(others):
        theirs = ours and place < _MOST_COMPARED_BY_EXAMPLE and answers_of(other)
        if not (ours and theirs and (theirs.ids, theirs.names) == (ours.ids, ours.names)):
            yield None
            continue
        errors = ours.errors(best.objective)
        pairs = errors - theirs.errors(best.objective)
        if len(pairs) < 2:
            yield None
            continue
        # Near twins differ the same way on every example, which passes a paired test however small the gap.
        margin = max(_margin(pairs), _NEGLIGIBLE * float(errors.std()) / math.sqrt(len(errors)))
        size = abs(float(pairs.mean()))
        measure = best.objective
        score_gap = abs(other.mean - best.mean)
        # A loss on a scaled target is a fixed multiple of the examples' errors. Most other metrics are not.
        factor = best.mean / errors.mean() if measure == "val_loss" and errors.any() else 1.0
        if not math.isclose(size * factor, score_gap, rel_tol=0.02, abs_tol=1e-6):
            factor = 1.0
            measure = "the mean error of an example"
        yield ScoreGap(size * factor, margin * factor, measure, len(pairs), "validation example")


def _margin(pairs: Any) -> float:
    """Return the largest mean of these paired differences that a t-test at the 5% level cannot tell from zero."""
    import numpy as np
    from scipy.special import stdtrit

    error = np.std(pairs, ddof=1) / math.sqrt(len(pairs))
    return float(error * stdtrit(len(pairs) - 1, 1 - _TIE_LEVEL / 2))


def shared_error(ended: Iterable[Summary]) -> str | None:
    """Return the user's error with which all of these trials failed, or None if they did not all fail with one."""
    causes = {
        summary.cause if faults_of(summary)[-1:] == ["user_error"] and not summary.diverged else None
        for summary in ended
    }
    return causes.pop() if len(causes) == 1 else None


def is_hopeless(sweep: Sweep, ended: Mapping[str, Summary]) -> bool:
    """Return whether a sweep should stop: several trials, and all so far, share one error that no varied key
    has any bearing on.
    """
    if ended and all(summary.cause.startswith("--sweep ") for summary in ended.values()):
        return True  # A worker has refused a name, whatever its value.
    tried = [trial for trial in sweep.trials if trial.folder in ended]
    return (
        len(tried) >= FAILURES_TO_GIVE_UP
        and shared_error(ended.values()) is not None
        and all(len({trial.overrides.get(key) for trial in tried}) > 1 for key in sweep.varied)
    )
