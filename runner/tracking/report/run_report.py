"""`report.html` for one run."""

from __future__ import annotations

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macml.callbacks import events as e
from macml.runner.records import baseline_scores, file_names
from macml.runner.records.job import Job
from macml.runner.records.run_folder import our_file
from macml.runner.records.secrets import Secrets
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.curves import Curves
from macml.runner.tracking.parameters import parameters
from macml.runner.tracking.report.learning import Learning
from macml.runner.tracking.report.rendering import write_page
from macml.runner.tracking.report.review import review_of
from macml.runner.tracking.report.run_figure import Stretch, run_figure

_MOST_NOTICES = 20
_MOST_TIMELINES = 4
_MOST_MEMORY_SAMPLES = 2000


def write_report(job: Job, folder: Path, events: Iterable[e.Event]) -> None:
    """Write a run's `report.html` from its events, with its secrets hidden."""
    story, fits, notices = _fold_events(events)
    hide = Secrets.of_job(job).hide
    finished = story.status == "finished"
    line = sentences.start_with_line(story) if finished else None
    number = story.scored_fit if story.scored_fit in fits else max(fits, default=0)
    fit = fits.get(number, _FitCurves())
    several = max(fits, default=0) > 0
    learning = Learning(fit.epochs, story.metrics if finished else {})
    review = review_of(folder) if finished and job.kind.from_config else {}
    # An earlier release stored the matrix with its events, and no answers.
    confusion = review.get("confusion") or (story.exported and story.exported.details.get("confusion"))
    timelines = {
        index: run_figure(list(each.stretches.values()), each.series)
        for index, each in sorted(fits.items())
        if any(stretch.last_step for stretch in each.stretches.values())
        and (index == number or index in _fits_with_faults(fits))
    }
    troubled = [index for index in _fits_with_faults(fits) if index in timelines]
    write_page(
        our_file(folder, file_names.REPORT),
        "run.html.jinja",
        name=hide(job.settings.mlflow.run_name or job.name),
        job=hide(job.name),
        story=story,
        began=time.strftime("%Y-%m-%d %H:%M", time.localtime(story.started.time)) if story.started else "",
        verdict=_verdict(story, learning, review, confusion) if finished else "",
        lost=finished and story.baselines and baseline_scores.loss_sentence(story.baselines),
        outcome=sentences.outcome_sentence(story),
        verified=hide(sentences.verified_sentence(story)) if finished else "",
        cause=hide(story.ended.cause) if story.ended else "",
        traceback=hide(story.ended.traceback) if story.ended else "",
        faults=_faults(story, hide, several),
        timelines=[(f"Fit call {index + 1}" if several else "", timelines[index]) for index in troubled],
        start_with=line and shlex.quote(line),
        of_fit=f" in fit call {number + 1}" if several else "",
        curves=learning.figure(),
        steps=None if number in troubled else timelines.get(number),
        review=review,
        confusion=confusion,
        mistakes=[
            each | {"text": hide(each["text"])} if "text" in each else each
            for each in review.get("mistakes", ())
        ],
        notices=hide(notices),
        placement=_placement(story),
        config=parameters(job, story),
    )


def _verdict(story: Story, learning: Learning, review: dict[str, Any], confusion: Any) -> str:
    """Return the report's opening sentences: how the model scores, whether that is verified, and how the
    learning went.
    """
    if scored := story.baselines:
        others = " and ".join(f"{each['score']:.4g} for {each['name']}" for each in scored.baselines.values())
        score = f"{scored.metric} {scored.own:.4g}, against {others}"
    elif confusion:
        score = (
            f"a held-out accuracy of {confusion['accuracy']:.4g}, against {confusion['baseline']:.4g} for always "
            f"answering “{confusion['commonest']}”"
        )
    elif "mae" in review:
        score = f"a held-out mean absolute error of {review['mae']:.4g}, against {review['mean_error']:.4g} for the mean"
    else:
        held_out = {name: value for name, value in story.metrics.items() if name.startswith("val_")}
        score = " and ".join(
            f"{name} {value:.4g}" for name, value in list((held_out or story.metrics).items())[:2]
        )
    verified = "verified" if story.trust.verified else "not verified"
    opening = (
        f"The model scores {score}, and the result is {verified}." if score else f"The result is {verified}."
    )
    return f"{opening} {learning.sentence}".strip()


@dataclass
class _FitCurves:
    """What is drawn of one fit call."""

    epochs: dict[int, dict[str, float]] = field(default_factory=dict)
    series: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    stretches: dict[int, Stretch] = field(default_factory=dict)
    """By the number of the attempt."""


def _fits_with_faults(fits: dict[int, _FitCurves]) -> list[int]:
    """Return the indices of the first few fit calls in which an attempt met a fault."""
    found = (
        index for index, fit in sorted(fits.items()) if any(one.has_fault for one in fit.stretches.values())
    )
    return list(found)[:_MOST_TIMELINES]


def _fold_events(events: Iterable[e.Event]) -> tuple[Story, dict[int, _FitCurves], list[str]]:
    """Fold a run's events into its story, what to draw of each fit call, and its first notices."""
    story = Story()
    curves = Curves(numbers_every_fit=True)
    points = []
    fits: dict[int, _FitCurves] = defaultdict(_FitCurves)
    notices: dict[str, None] = {}
    for event in events:
        story.add(event)
        points += curves.add(event)
        if isinstance(event, e.Notice) and len(notices) < _MOST_NOTICES:
            notices[event.text] = None
        if not story.attempts:
            continue
        attempt = story.attempts[-1]
        number = len(story.attempts)
        index = attempt.fit.fit if attempt.fit else story.resume_point[0]
        match event:
            case e.SystemSampled() if attempt.fit:
                fits[index].series["memory"].append((event.step, event.memory_mb))
            case e.EpochEnded():
                # Later epochs than this one are those of an attempt that was rolled back.
                kept = fits[event.fit].epochs
                while kept and next(reversed(kept)) > event.epoch:
                    kept.popitem()
                kept[event.epoch + 1] = event.metrics
            case e.FitStarted() | e.StepsEnded() | e.AttemptEnded():
                fits[index].stretches[number] = Stretch(
                    number, attempt.device, attempt.first_step, attempt.last_step, attempt.fault is not None
                )
    by_prefix = {f"fit_{index + 1}": fit for index, fit in fits.items()}
    for point in (*points, *curves.uncommitted()):
        prefix, _, name = point.name.partition("/")
        fit = by_prefix.get(prefix)
        if fit and fit.stretches and point.step <= fit.stretches[max(fit.stretches)].last_step:
            fit.series[name].append((point.step, point.value))
    for fit in fits.values():
        memory = fit.series["memory"]
        fit.series["memory"] = memory[:: 1 + len(memory) // _MOST_MEMORY_SAMPLES]
    return story, dict(fits), list(notices)


def _faults(story: Story, hide: Callable[[str], str], several: bool) -> list[dict[str, Any]]:
    """Return a row for each attempt that met a fault: where it was, the evidence, the remedy and the time lost."""
    return [
        {
            "attempt": index + 1,
            "device": f"on the {attempt.plan.place}" if story.names_a_device else "",
            "place": sentences.place(
                attempt.fit.fit if attempt.fit else attempt.fault.fit, attempt.last_step, several
            ),
            "fault": attempt.fault,
            "evidence": hide(attempt.fault.evidence),
            "remedy": attempt.answer and sentences.remedy_sentence(attempt.answer),
            "seconds_lost": story.seconds_lost(index),
        }
        for index, attempt in enumerate(story.attempts)
        if attempt.fault
    ]


def _placement(story: Story) -> list[tuple[str, str]]:
    """Return each layer's name with where it ran at the end, or [] if TensorFlow did not have the GPU."""
    last = story.attempts[-1] if story.attempts else None
    found = story.placement
    if last is None or not last.plan.tensorflow_has_the_gpu or found is None:
        return []
    pinned = last.plan.pinned_layers

    def place(layer: str) -> str:
        """Say where a layer ran: on the GPU, on the CPU, or with some ops on each."""
        if layer in pinned:
            return "CPU (pin_to_cpu)"
        return f"GPU, but {', '.join(found.cpu_ops[layer])} on the CPU" if layer in found.cpu_ops else "GPU"

    return [(layer, place(layer)) for layer in dict.fromkeys((*found.layers, *found.cpu_ops))]
