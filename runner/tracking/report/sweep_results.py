"""A sweep's tables: `results.csv`, with the best candidate's trials first, and that candidate's `out_of_fold.csv`."""

from __future__ import annotations

import csv
import itertools
from pathlib import Path
from typing import Any

from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.ranking import HALTED, Ranking, Trial, faults_of, status_of
from macml.runner.records.secrets import Secrets
from macml.runner.records.spreadsheet import as_text_cell

_SWEPT = "--sweep "


def write_results(folder: Path, ranking: Ranking) -> None:
    """Write a sweep's `results.csv`, with one row for each trial and the best candidate's first."""
    rows: list[dict[str, Any]] = []
    for rank, candidate in enumerate(ranking.candidates, 1):
        score = (
            {"rank": rank, "mean": candidate.mean, "spread": candidate.spread} if candidate.is_scored else {}
        )
        rows += [score | _row(trial, ranking) for trial, _ in candidate.trials]
    rows += [_row(trial, ranking) for trial in ranking.sweep.trials if trial.refit]
    repeats = [name for name in ("fold", "seed") if any(row.get(name) is not None for row in rows)]
    varied = [_column_of(key, ranking) for key in ranking.varied]
    columns = ["rank", "trial", *varied, *repeats, "status", *ranking.metric_names]
    if repeats:
        columns += ["mean", "spread"]
    columns += ["device", "faults", "remedies", "attempts"]
    columns = list(dict.fromkeys([*columns, "seconds_lost", "mlflow_run_id", "cause", "epochs"]))
    rows = Secrets.of_overrides(ranking.sweep.overrides).hide(rows)
    # A script's names are its own, so where one is also a column of ours, ours takes a prefix.
    swept = ranking.varied if ranking.sweep.script else ()
    heads = [f"run_{name}" if name in swept else name.removeprefix(_SWEPT) for name in columns]
    table: list[list[Any]] = [heads, *([row.get(column) for column in columns] for row in rows)]
    with (
        replacing(folder / file_names.RESULTS) as scratch,
        scratch.open("w", newline="", encoding="utf-8") as file,
    ):
        for cells in table:
            csv.writer(file).writerow(as_text_cell(cell) if isinstance(cell, str) else cell for cell in cells)


def write_out_of_fold(folder: Path, ranking: Ranking) -> None:
    """Join the winner's `out_of_fold.csv` files into one for the sweep if each of its folds has left one, or
    else delete a stale one.
    """
    trials = [trial for trial, _ in ranking.best.trials] if ranking.best else []
    parts = [folder / trial.folder / file_names.OUT_OF_FOLD for trial in trials]
    if not (parts and all(map(Path.exists, parts)) and trials[0].fold is not None):
        if any(trial.fold is not None for trial in ranking.sweep.trials):
            (folder / file_names.OUT_OF_FOLD).unlink(missing_ok=True)  # An earlier winner's.
        return
    with (
        replacing(folder / file_names.OUT_OF_FOLD) as scratch,
        scratch.open("w", newline="", encoding="utf-8") as whole,
    ):
        for part in parts:
            with part.open(newline="", encoding="utf-8") as file:
                header_rows = 0 if part == parts[0] else 1
                csv.writer(whole).writerows(itertools.islice(csv.reader(file), header_rows, None))


def _column_of(key: str, ranking: Ranking) -> str:
    """Return the internal column name of a varied key.

    A script's gets a prefix, so that it cannot clash with one of ours.
    """
    return _SWEPT + key if ranking.sweep.script else key


def _row(trial: Trial, ranking: Ranking) -> dict[str, Any]:
    """Return a trial's row of `results.csv`: its overrides, status, metrics, device and faults."""
    summary = ranking.summaries.get(trial.folder)
    row: dict[str, Any] = {"fold": trial.fold, "seed": trial.seed}
    row |= {_column_of(key, ranking): value for key, value in trial.overrides.items()}
    row |= {"trial": trial.folder, "status": status_of(summary, ranking.objective)}
    if summary is None or not summary.attempts:
        return row
    return (
        (summary.metrics if summary.status in ("finished", *HALTED) else {})
        | row
        | {
            "device": summary.attempts[-1]["device"],
            "faults": " ".join(faults_of(summary)),
            "remedies": " ".join(summary.attempts[-1]["remedies"]),
            "attempts": len(summary.attempts),
            "seconds_lost": summary.seconds_lost,
            "mlflow_run_id": summary.mlflow_run_id,
            "cause": summary.cause,
            "epochs": summary.epochs,
        }
    )
