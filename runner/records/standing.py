"""How a run or a sweep stands, folded from its events. `catalog.py` lists these facts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import stored_job, story_of
from macml.runner.records.story import Story
from macml.runner.records.sweep_folder import stored_sweep

KILLED = "killed"
_OVER = ("finished", "failed", "pruned")


def of_run(folder: Path, *, is_live: bool) -> dict[str, Any]:
    """Return the facts that a listing shows of a run. Raises BadInput if its folder is damaged."""
    job = stored_job(folder)
    story = story_of(folder)
    has_ended_once = (folder / file_names.SUMMARY).exists()
    if story.started is None and has_ended_once:
        raise BadInput(f"{folder / file_names.EVENTS} is damaged. Repair the run with resume={folder}.")
    facts = {
        "name": job.name,
        "status": status_of_run(story, is_live=is_live),
        "started": story.started.time if story.started else (folder / file_names.JOB).stat().st_mtime,
        "seconds": _seconds_worked(story),
        "metrics": story.metrics,
    }
    if is_live:
        facts |= {"progress": _share_done(story), "seconds_left": _seconds_left(story)}
    return facts


def status_of_run(story: Story, *, is_live: bool) -> str:
    """Return a run's status. One that has not ended and whose supervisor is gone has been killed."""
    if is_live:
        return "running"
    return KILLED if story.status == "running" else story.status


def of_sweep(folder: Path, *, is_live: bool) -> dict[str, Any]:
    """Return the facts that a listing shows of a sweep. Raises BadInput if its folder is damaged."""
    sweep = stored_sweep(folder)
    stories = {trial.folder: story_of(folder / trial.folder) for trial in sweep.trials}
    begun = {name: story.summary(str(folder / name)) for name, story in stories.items() if story.started}
    ranking = Ranking(sweep, begun)
    winner = ranking.winner
    seconds = sum(map(_seconds_worked, stories.values()))
    facts = {
        "name": f"sweep of {sweep.name}",
        "status": status_of_sweep(folder, ranking, is_live=is_live),
        "started": sweep.began,
        "seconds": seconds,
        "metrics": ranking.summaries[winner.folder].metrics if winner else {},
        "objective": ranking.objective,
    }
    if is_live and stories:
        shares = [1.0 if story.status in _OVER else _share_done(story) or 0.0 for story in stories.values()]
        done = sum(shares) / len(shares)
        facts |= {"progress": done, "seconds_left": seconds * (1 - done) / done if done else None}
    return facts


def status_of_sweep(folder: Path, ranking: Ranking, *, is_live: bool) -> str:
    """Return a sweep's status. It has been killed if work is left and nothing shows that it was stopped."""
    if is_live:
        return "running"
    statuses = {summary.status for summary in ranking.summaries.values()}
    if ranking.sweep.trials and not ranking.has_work_left:
        return "failed" if "failed" in statuses else "finished"
    if "running" in statuses:
        return KILLED
    # Each command that ends writes the report, after the last event of its trials.
    report = folder / file_names.REPORT
    journals = [folder / name / file_names.EVENTS for name in ranking.summaries]
    has_ended = report.exists() and all(one.stat().st_mtime <= report.stat().st_mtime for one in journals)
    if "interrupted" in statuses or has_ended:
        return "failed" if statuses == {"failed"} else "interrupted"
    return KILLED


def _seconds_worked(story: Story) -> float:
    """Return the time that a run's attempts have taken."""
    return sum(attempt.ended - attempt.started for attempt in story.attempts)


def _share_done(story: Story) -> float | None:
    """Return the share of its steps that the present fit call has made, or None if their number is unknown."""
    attempt = story.attempts[-1] if story.attempts else None
    total = attempt.fit.total_steps if attempt and attempt.fit else None
    return min(1.0, attempt.last_step / total) if attempt and total else None


def _seconds_left(story: Story) -> float | None:
    """Return how long the present fit call will take at its pace so far, or None if that is not known yet."""
    attempt = story.attempts[-1] if story.attempts else None
    if attempt is None or attempt.fit is None or attempt.steps_left is None:
        return None
    made = attempt.last_step - attempt.first_step
    return (attempt.ended - attempt.fit.time) * attempt.steps_left / made if made > 0 else None
