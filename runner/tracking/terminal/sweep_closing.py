"""The last lines of a sweep: the ranking, the winner, and where things are."""

from __future__ import annotations

from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from macml.callbacks.events import Tracked
from macml.runner.records import baseline_scores, file_names
from macml.runner.records.ranking import Candidate, Ranking
from macml.runner.records.run_folder import story_of
from macml.runner.tracking import sentences
from macml.runner.tracking.terminal.closing import mlflow_rows, predict_command, print_rows, short_path
from macml.runner.tracking.terminal.console import open_console, say

_MOST_ROWS = 20


def print_sweep_summary(
    console: Console,
    ranking: Ranking,
    folder: Path,
    rerun: str | None,
    tracked: Tracked | None,
    mlflow_problem: str | None,
    hopeless: bool,
    out_of_time: bool = False,
) -> None:
    """Print how a sweep ended: its ranking, its winner, where its files are and the commands to go on with."""
    statuses = set(ranking.statuses)
    resume = f"macml-train resume={short_path(folder)}"
    say(console, "")
    if any(candidate.is_scored or candidate.so_far for candidate in ranking.candidates):
        print_ranking(console, ranking, ranking.candidates)
        say(console, "")
    outcome, *winner = sentences.sweep_sentences(ranking)
    if out_of_time:
        outcome = f"Stopped in time for sweep.max_hours. {outcome}"
    say(
        console,
        outcome,
        "bold green" if statuses <= {"finished", "pruned"} and not out_of_time else "bold yellow",
    )
    for sentence in winner:
        say(console, sentence)
    cross_validated = any(trial.fold is not None for trial in ranking.sweep.trials)
    out_of_fold = folder / file_names.OUT_OF_FOLD
    scored = ranking.winner and story_of(folder / ranking.winner.folder).baselines
    rows = {
        "Baselines": scored and baseline_scores.scores_line(scored),
        "Winner": ranking.winner and short_path(folder / ranking.winner.folder),
        "Best again": rerun,
        "Refit it": f"{resume} sweep.refit=true" if rerun and cross_validated and not ranking.refit else None,
        "Resume": resume if (ranking.has_work_left or out_of_time) and not hopeless else None,
        "Finish all": f"{resume} sweep.prune=false" if "pruned" in statuses else None,
        "Retry": f"{resume} sweep.rerun_failed=true" if "failed" in statuses else None,
        "Results": short_path(folder / file_names.RESULTS),
        "By row": short_path(out_of_fold) if out_of_fold.exists() else None,
        "Report": short_path(folder / file_names.REPORT),
    }
    print_rows(console, rows | mlflow_rows(tracked, mlflow_problem, folder))
    print_rows(console, {"Next": ranking.winner and not ranking.sweep.script and predict_command(folder)})
    if hopeless:
        cause = next(summary.cause for summary in ranking.summaries.values() if summary.cause)
        say(
            open_console(stderr=True),
            f"\nEvery trial fails the same way, so the sweep stopped. {cause}",
            "bold red",
        )


def print_ranking(console: Console, ranking: Ranking, candidates: list[Candidate]) -> None:
    """Print the best candidates as an aligned table of their values, scores, devices and faults."""
    keys = ranking.varied
    table = [["rank", *keys, ranking.objective, "device", "faults"]]
    for rank, candidate in enumerate(candidates[:_MOST_ROWS], 1):
        values = [candidate.trials[0][0].overrides.get(key, "") for key in keys]
        place = str(rank) if candidate.is_scored else ""
        table.append(
            [place, *values, sentences.score(candidate), candidate.devices, ", ".join(candidate.faults)]
        )
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(console, "  ".join(cells).rstrip(), {0: "dim", 1: "bold"}.get(number, ""))
    if (more := len(candidates) - _MOST_ROWS) > 0:
        say(console, f"and {more:,} more in results.csv", "dim")
