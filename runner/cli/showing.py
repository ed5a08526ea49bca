"""`macml show`: the closing lines of a run or the ranking of a sweep, as far as it has come. It changes nothing."""

from __future__ import annotations

from pathlib import Path

from macml.callbacks.events import RunEnded
from macml.runner.records import standing
from macml.runner.records.catalog import is_live
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import stored_job, story_of
from macml.runner.records.secrets import Secrets
from macml.runner.records.sweep_folder import holds_a_sweep, stored_sweep, summaries
from macml.runner.sweep.best_again import best_again_command
from macml.runner.tracking import sentences
from macml.runner.tracking.terminal.closing import print_rows, print_summary, short_path
from macml.runner.tracking.terminal.console import open_console, say
from macml.runner.tracking.terminal.listing import progress_text
from macml.runner.tracking.terminal.sweep_closing import print_ranking, print_sweep_summary


def show(folder: Path) -> None:
    """Print how the run or the sweep in a folder stands. Raises BadInput if it holds neither."""
    if holds_a_sweep(folder):
        _show_sweep(folder)
    else:
        _show_run(folder)


def _show_run(folder: Path) -> None:
    """Print a run's closing lines, or its progress and latest scores while it lives."""
    live = is_live(folder)
    facts = standing.of_run(folder, is_live=live)
    console = open_console(secrets=Secrets.of_job(stored_job(folder)))
    story = story_of(folder)
    say(console, facts["name"], "bold")
    if live:
        story.ended = None
        say(console, sentences.outcome_sentence(story))
        progress = progress_text(facts["progress"], facts["seconds_left"])
        rows = {
            "Progress": progress,
            "So far": sentences.metrics_line(story.metrics),
            "Folder": short_path(folder),
        }
        print_rows(console, rows)
        return
    if facts["status"] == standing.KILLED:
        story.ended = RunEnded(standing.KILLED, 1)
    print_summary(console, story, folder, None)


def _show_sweep(folder: Path) -> None:
    """Print a sweep's closing lines, or its ranking so far while it lives."""
    live = is_live(folder)
    facts = standing.of_sweep(folder, is_live=live)
    sweep = stored_sweep(folder)
    ranking = Ranking(sweep, summaries(folder, sweep))
    console = open_console(secrets=Secrets.of_overrides(sweep.overrides))
    progress = progress_text(facts.get("progress"), facts.get("seconds_left"))
    state = ", ".join(filter(None, [facts["status"], progress]))
    say(console, f"{sentences.capitalised(facts['name'])}: {state}.", "bold")
    if not live:
        print_sweep_summary(console, ranking, folder, best_again_command(ranking), None, None, hopeless=False)
    elif scored := [candidate for candidate in ranking.candidates if candidate.is_scored or candidate.so_far]:
        print_ranking(console, ranking, scored)
