"""The searchable tags of an MLflow run, and its description."""

from __future__ import annotations

import getpass
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from macml.callbacks.events import RunStarted
from macml.runner.policy.plan import name_of
from macml.runner.records import baseline_scores
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.epochs import Learning

_MOST_FAULTS_TOLD = 8


def run_name(job: Job, folder: Path) -> str:
    """Return the name that the user gave the run, or else one that starts with its folder's name."""
    given = job.settings.mlflow.run_name
    if SWEEP_TAG in job.tags:
        return f"{folder.name}: {given or job.name} ({folder.parent.name})"
    return given or f"{folder.name}: {job.name}"


def lasting_tags(job: Job, started: RunStarted) -> dict[str, str]:
    """Return the tags that are set once, when the run is created: the stack, the source, the user and the git commit."""
    tags = {f"stack.{name}": value for name, value in started.stack.items()}
    tags |= {"mlflow.source.name": f"macml {job.entry}", "mlflow.source.type": "LOCAL", **job.tags}
    try:
        tags["mlflow.user"] = getpass.getuser()
        git = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=job.directory, capture_output=True, text=True, timeout=5
        )
    except (OSError, KeyError, subprocess.SubprocessError):
        return tags
    return tags | ({"mlflow.source.git.commit": git.stdout.strip()} if git.returncode == 0 else {})


def changing_tags(story: Story, folder: Path, hide: Callable[[str], str]) -> dict[str, str]:
    """Return the tags that follow a run's progress: its status, device, faults, remedies and description."""
    tags = {"macml.folder": str(folder)}
    if not story.attempts:
        return tags
    kinds = dict.fromkeys(attempt.fault.kind.value for attempt in story.attempts if attempt.fault)
    answers = (remedy for attempt in story.attempts if attempt.answer for remedy in attempt.answer.remedies)
    remedies = dict.fromkeys(map(name_of, (*answers, *story.attempts[-1].remedies)))
    summary = story.summary("")
    if exported := Learning.of_fit(story).exported:
        tags["exported_epoch"] = str(exported)
    doubts = summary.not_checked or ([] if summary.verified else ["the run has not finished"])
    return tags | {
        "status": story.status,
        "device": story.attempts[-1].device if story.names_a_device else "none",
        "engine": story.attempts[-1].plan.engine,
        "faults": ",".join(kinds) or "none",
        "remedies": ",".join(remedies) or "none",
        "verified": str(summary.verified).lower(),
        "not_checked": hide("; ".join(doubts)) or "none",
        "longest_stretch": str(summary.longest_stretch),
        "attempts": str(len(story.attempts)),
        "seconds_lost": str(summary.seconds_lost),
        "mlflow.note.content": "\n\n".join(as_markdown(hide(paragraph)) for paragraph in _description(story)),
    }


def _description(story: Story) -> list[str]:
    """Return the paragraphs of the run's description in MLflow: its outcome, its faults and remedies, and its scores."""
    changes = [attempt.answer for attempt in story.attempts if attempt.answer]
    told = [f"{sentences.fault_sentence(c.fault)} {sentences.remedy_sentence(c)}" for c in changes]
    if len(told) > _MOST_FAULTS_TOLD:
        told[3:-3] = [f"{len(told) - 6} more faults are in report.html."]
    if story.ended is None:
        return ["Running.", *told]
    ending = story.ended.cause or sentences.metrics_line(story.metrics, separator=", ")
    if location := sentences.error_location(story):
        ending = f"In {location}: {ending}"
    length = Learning.of_fit(story).length_sentence if story.status == "finished" else None
    compared = baseline_scores.sentences(story.baselines)
    verified = story.status == "finished" and f"Verified? {sentences.verified_sentence(story)}"
    return [
        sentences.outcome_sentence(story),
        *told,
        *filter(None, [ending, length, verified or None]),
        *compared,
    ]


def as_markdown(text: str) -> str:
    """Escape a text so that Markdown shows it as it is.

    Character references survive every dialect; backslashes do not.
    """
    return re.sub(r"[\\`*_{}\[\]<>#|~$&!]", lambda found: f"&#{ord(found[0])};", text)
