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
from macml.runner.number_text import format_number
from macml.runner.records import baseline_scores, file_names
from macml.runner.records.job import Job
from macml.runner.records.run_folder import our_file
from macml.runner.records.secrets import Secrets
from macml.runner.records.story import Story
from macml.runner.records.trained_run import description_of
from macml.runner.tracking import sentences
from macml.runner.tracking.curves import Curves
from macml.runner.tracking.epochs import Learning
from macml.runner.tracking.loading_code import loading_lines_of_run
from macml.runner.tracking.mlflow.locations import run_link
from macml.runner.tracking.parameters import parameters
from macml.runner.tracking.report.learning import MOST_CHARTS, learning_charts
from macml.runner.tracking.report.rendering import write_page
from macml.runner.tracking.report.review import review_of
from macml.runner.tracking.report.run_figure import Stretch, run_figure

_MOST_NOTICES = 20
_MOST_TIMELINES = 4
_MOST_FITS_DRAWN = 12
_MOST_MEMORY_SAMPLES = 2000


def write_report(job: Job, folder: Path, events: Iterable[e.Event]) -> None:
    """Write a run's `report.html` from its events, with its secrets hidden."""
    story, fits, notices = _fold_events(events)
    hide = Secrets.of_job(job).hide
    finished = story.status == "finished"
    line = sentences.start_with_line(story) if finished else None
    number = story.scored_fit if story.scored_fit in fits else max(fits, default=0)
    several = max(fits, default=0) > 0
    learning = Learning.of_fit(story, number)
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
        verdict=_verdict(story, learning, review, confusion, several) if finished else "",
        targets=_target_names(folder) if finished and job.kind.from_config else [],
        length=learning.length_sentence if finished and not several else "",
        location=hide(sentences.error_location(story)),
        loading=loading_lines_of_run(story, Path(our_file(folder, file_names.MODEL).name)),
        mlflow_link=story.tracked and run_link(story.tracked),
        lost=finished and story.baselines and baseline_scores.loss_sentence(story.baselines),
        outcome=sentences.outcome_sentence(story),
        verified=hide(sentences.verified_sentence(story)) if finished else "",
        cause=hide(story.ended.cause) if story.ended else "",
        traceback=hide(story.ended.traceback) if story.ended else "",
        faults=_faults(story, hide, several),
        timelines=[(f"Fit call {index + 1}" if several else "", timelines[index]) for index in troubled],
        start_with=line and shlex.quote(line),
        of_fit=f" in fit call {number + 1}" if several else "",
        fit_calls=_describe_fit_calls(story, sorted(fits), number),
        several=several,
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


def _target_names(folder: Path) -> list[str]:
    """Return the names of the columns that a run's model predicts, or [] if its data has no columns."""
    description = description_of(folder) or {}
    read = description.get("encoding", {}).get("reading", {}).get("targets")
    return list(read or description.get("targets") or ())


def _describe_fit_calls(story: Story, indices: list[int], scored: int) -> list[dict[str, Any]]:
    """Return each fit call's number, length and last metrics, with charts for the first few and the scored one."""
    described = []
    for index in indices:
        learning = Learning.of_fit(story, index)
        last_metrics = learning.epochs[max(learning.epochs)] if learning.epochs else {}
        charts = MOST_CHARTS if index == scored or len(indices) <= 3 else 1
        is_drawn = index == scored or index < _MOST_FITS_DRAWN
        described.append(
            {
                "number": index + 1,
                "length": learning.length_sentence,
                "metrics": sentences.metrics_line(last_metrics, separator=", "),
                "charts": learning_charts(learning, charts) if is_drawn else "",
            }
        )
    return described


def _verdict(story: Story, learning: Learning, review: dict[str, Any], confusion: Any, several: bool) -> str:
    """Return the report's opening sentences: how the model scores, whether that is verified, and how the
    learning went.
    """
    if scored := story.baselines:
        others = " and ".join(
            f"{format_number(each['score'])} for {each['name']}" for each in scored.baselines.values()
        )
        score = f"{scored.metric} {format_number(scored.own)}, against {others}"
    elif confusion:
        accuracy = format_number(confusion["accuracy"])
        baseline = format_number(confusion["baseline"])
        score = f"a held-out accuracy of {accuracy}, against {baseline} for always answering “{confusion['commonest']}”"
    elif "mae" in review:
        error = format_number(review["mae"])
        baseline = format_number(review["mean_error"])
        score = f"a held-out mean absolute error of {error}, against {baseline} for the mean"
    else:
        held_out = {name: value for name, value in story.metrics.items() if name.startswith("val_")}
        losses_first = sorted(
            (held_out or story.metrics).items(), key=lambda item: not item[0].endswith("loss")
        )
        score = sentences.metrics_line(dict(losses_first[:2]), separator=" and ")
    verified = "verified" if story.trust.verified else "not verified"
    model = f"The model of fit call {story.scored_fit + 1}" if several else "The model"
    opening = (
        f"{model} scores {score}, and the result is {verified}." if score else f"The result is {verified}."
    )
    return f"{opening} {learning.sentence}".strip()


@dataclass
class _FitCurves:
    """What is drawn of one fit call."""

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
    """Return each layer and each pinned op with where it ran at the end, or [] if TensorFlow did not have the GPU."""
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

    layers = dict.fromkeys((*found.layers, *found.cpu_ops))
    # Keras's own names for layers begin with a small letter, and TensorFlow's for ops with a capital.
    ops = sorted(name for name in pinned if name not in layers and name[:1].isupper())
    rows = [(layer, place(layer)) for layer in layers]
    return rows + [(f"the op {op}", "CPU (pin_to_cpu), in every layer") for op in ops]
