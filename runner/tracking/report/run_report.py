"""`report.html` for one run."""

from __future__ import annotations

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from macml.callbacks import events as e
from macml.runner.records import baseline_scores, file_names
from macml.runner.records.job import Job
from macml.runner.records.run_folder import our_file
from macml.runner.records.secrets import Secrets, flatten
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.curves import Curves
from macml.runner.tracking.report.rendering import write_page
from macml.runner.tracking.report.run_figure import run_figure

_MOST_NOTICES = 20
_MOST_MEMORY_SAMPLES = 2000


def write_report(job: Job, folder: Path, events: Iterable[e.Event]) -> None:
    story, series, notices = _read(events)
    hide = Secrets.of_job(job).hide
    line = sentences.start_with_line(story) if story.status == "finished" else None
    write_page(
        our_file(folder, file_names.REPORT),
        "run.html.jinja",
        name=hide(job.settings.mlflow.run_name or job.name),
        job=hide(job.name),
        story=story,
        began=time.strftime("%Y-%m-%d %H:%M", time.localtime(story.started.time)) if story.started else "",
        outcome=sentences.outcome_sentence(story),
        verified=hide(sentences.verified_sentence(story)) if story.status == "finished" else "",
        cause=hide(story.ended.cause) if story.ended else "",
        traceback=hide(story.ended.traceback) if story.ended else "",
        figure=run_figure(story.attempts, series) if any(a.last_step for a in story.attempts) else None,
        faults=_faults(story, hide),
        start_with=line and shlex.quote(line),
        notices=hide(notices),
        placement=_placement(story),
        baselines=baseline_scores.sentences(story.baselines),
        confusion=story.exported and story.exported.details.get("confusion"),
        config=flatten(hide(job.arguments)),
    )


def _read(events: Iterable[e.Event]) -> tuple[Story, dict[str, list[tuple[int, float]]], list[str]]:
    story, curves, points = Story(), Curves(), []
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    notices: dict[str, None] = {}
    for event in events:
        story.add(event)
        points += [point for point in curves.add(event) if not point.name.startswith("system/")]
        if isinstance(event, e.SystemSampled):
            series["memory"].append((event.step, event.memory_mb))
        elif isinstance(event, e.Notice) and len(notices) < _MOST_NOTICES:
            notices[event.text] = None
    last = story.attempts[-1] if story.attempts else None
    # Of a script's several fit calls, the last is drawn.
    prefix = f"fit_{last.fit.fit}/" if last and last.fit and last.fit.fit else ""
    for point in (*points, *curves.uncommitted()):
        if last and point.name.startswith(prefix) and point.step <= last.last_step:
            series[point.name.removeprefix(prefix)].append((point.step, point.value))
    series["memory"] = series["memory"][:: 1 + len(series["memory"]) // _MOST_MEMORY_SAMPLES]
    return story, series, list(notices)


def _faults(story: Story, hide: Callable[[str], str]) -> list[dict[str, Any]]:
    return [
        {
            "attempt": index + 1,
            "device": attempt.plan.place,
            "step": attempt.last_step,
            "fault": attempt.fault,
            "evidence": hide(attempt.fault.evidence),
            "remedy": attempt.answer and sentences.remedy_sentence(attempt.answer),
            "seconds_lost": story.seconds_lost(index),
        }
        for index, attempt in enumerate(story.attempts)
        if attempt.fault
    ]


def _placement(story: Story) -> list[tuple[str, str]]:
    """Each layer, and where it ran at the end."""
    last, found = story.attempts[-1] if story.attempts else None, story.placement
    if last is None or not last.plan.tensorflow_has_the_gpu or found is None:
        return []
    pinned = last.plan.pinned_layers

    def place(layer: str) -> str:
        if layer in pinned:
            return "CPU (pin_to_cpu)"
        return f"GPU, but {', '.join(found.cpu_ops[layer])} on the CPU" if layer in found.cpu_ops else "GPU"

    return [(layer, place(layer)) for layer in dict.fromkeys((*found.layers, *found.cpu_ops))]
