"""What happened, in words. The terminal, MLflow's description and the report all say it the same way."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath

from macml.callbacks.events import Fault, FaultKind, PlanChanged
from macml.configs.spelling import suggestion
from macml.runner.number_text import format_number
from macml.runner.policy.faults import FAULTS, HOW_TO_REPORT
from macml.runner.policy.pace import duration
from macml.runner.policy.plan import name_of
from macml.runner.policy.remedies import announce
from macml.runner.records.ranking import Candidate, Ranking, Sweep
from macml.runner.records.story import Story

MOST_METRICS_ON_A_LINE = 60
_LONGEST_QUOTE = 180
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARY_FILE = re.compile(r"/(site|dist)-packages/|/lib/python3[.\d]*/|^<|__autograph_generated")
_CLUTTER = re.compile(
    r"^the worker was ended by |^\(\d\) [A-Z_]+: |^\w+Error: | \[Op:.*|: NOT_FOUND: .*|\S*/(?=\S+[:,])"
)


def steps(count: int) -> str:
    """Format a number of steps, such as "1 step" or "1,200 steps"."""
    return f"{count:,} step" if count == 1 else f"{count:,} steps"


def place(fit: int, step: int, among_several: bool = False) -> str:
    """Format a place in a run, such as "step 40" or "step 40 of fit call 2"."""
    return f"step {step:,}" + (f" of fit call {fit + 1}" if fit or among_several else "")


def fault_sentence(fault: Fault) -> str:
    """Return the sentence that tells the user of a fault: where it happened, what it was, and its evidence."""
    evidence = " ".join(fault.evidence.split()).rstrip(".")
    headline = None if fault.diverged else FAULTS[fault.kind].headline
    if headline is None:
        what = evidence
    elif fault.op and FAULTS[fault.kind].names_an_op:
        what = f"{headline} ({' in '.join((fault.op, *fault.layers[:1]))})"
    else:
        what = (
            f"{headline} ({textwrap.shorten(_CLUTTER.sub('', evidence), _LONGEST_QUOTE, placeholder=' …')})"
        )
    where = place(fault.fit, fault.step or 0) if fault.step or fault.fit else ""
    sentence = f"{capitalised(where)}: {what}." if where else f"{capitalised(what)}."
    if fault.kind is FaultKind.UNCHECKED:
        return f"{sentence} {FAULTS[fault.kind].advice}"
    if fault.kind is FaultKind.INTERNAL:
        return f"{sentence} The traceback is in the attempt's log. {HOW_TO_REPORT}"
    return sentence


def remedy_sentence(change: PlanChanged) -> str:
    """Return the sentence that announces a change of plan, and the step from which the run goes on."""
    where = place(change.fit, change.from_step, among_several=bool(change.fault.fit))
    going_on = f"continuing from {where}" if change.from_step else f"starting from {where}"
    if change.replays and change.from_step:
        going_on = "running the script again"
    if change.taken_back == ("cpu",):
        return f"Moving back to the GPU, and {going_on}."
    if change.taken_back == ("mlx",):
        return f"Moving back to TensorFlow, and {going_on}."
    if not change.remedies:
        return f"Taking back {' and '.join(dict.fromkeys(map(name_of, change.taken_back)))}, and {going_on}."
    undone = "".join(f"{name_of(remedy)} did not help and is taken back. " for remedy in change.taken_back)
    return f"{undone}{announce(change.remedies[0])}, and {going_on}."


def outcome_sentence(story: Story) -> str:
    """Return the sentence that sums up a run: its status, steps, device, time and attempts."""
    if not story.attempts:
        return f"{capitalised(story.status)} before the first attempt."
    last = story.attempts[-1]
    count = len(story.attempts)
    seconds = duration(sum(attempt.ended - attempt.started for attempt in story.attempts))
    fit = last.fit.fit if last.fit else story.resume_point[0]
    how_far = f"at {place(fit, last.last_step)}"
    if story.status == "finished":
        how_far = (
            f"{fit + 1} fit calls, the last of {steps(last.last_step)}," if fit else steps(last.last_step)
        )
    device = f" on the {last.plan.place}" if story.names_a_device else ""
    sentence = f"{capitalised(story.status)} {how_far}{device}, after {seconds}"
    if count == 1:
        return f"{sentence}."
    lost = story.summary("").seconds_lost
    return f"{sentence} and {count} attempts" + (f"; faults cost {duration(lost)}." if lost else ".")


def verified_sentence(story: Story) -> str:
    """Answer, for a finished run, whether it is verified: "Yes." and how, or "No:" and its doubts.

    It speaks only of the work behind the result, and not of work that was thrown away after a fault.
    """
    trust = story.trust
    stretch = f"at most {steps(trust.longest_stretch)} apart" if trust.longest_stretch else ""
    if not trust.verified:
        rest = f" The other checks were {stretch}." if stretch else ""
        return f"No: {'; '.join(doubt.rstrip('.') for doubt in trust.doubts)}.{rest}"
    if not trust.work.engines:
        return "Yes. Every step ran on the CPU."
    devices = " and ".join("The GPU" if engine == "gpu" else "MLX" for engine in sorted(trust.work.engines))
    how = f" in checks {stretch}" if stretch else ""
    rest = "" if trust.on_gpu else " The rest ran on the CPU."
    return f"Yes. {devices} agreed with the CPU{how}.{rest}"


def start_with_line(story: Story) -> str | None:
    """Return the `fallback.start_with=[...]` override that starts on the plan that worked, or None without remedies."""
    remedies = story.attempts[-1].remedies if story.attempts else ()
    return f"fallback.start_with=[{','.join(remedies)}]" if remedies else None


def metrics_line(metrics: Mapping[str, float], separator: str = "  ") -> str:
    """Format metrics as names and rounded values on one line. Of very many, it gives the first and counts the rest."""
    items = [f"{name} {format_number(value)}" for name, value in metrics.items()]
    if len(items) > MOST_METRICS_ON_A_LINE:
        items[MOST_METRICS_ON_A_LINE:] = [f"and {len(items) - MOST_METRICS_ON_A_LINE:,} more"]
    return separator.join(items)


def error_location(story: Story) -> str:
    """Return the file and the line at which the user's own code failed, such as "train.py, line 14", or ""."""
    frames = _FRAME.findall(story.ended.traceback) if story.ended else []
    own = [frame for frame in frames if not _LIBRARY_FILE.search(frame[0])] or frames
    return f"{PurePath(own[-1][0]).name}, line {own[-1][1]}" if own else ""


def count(number: int, noun: str) -> str:
    """Format a number with its noun, in the plural unless the number is 1."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def sweep_name(sweep: Sweep) -> str:
    """Return the name under which a sweep is shown: its MLflow run name, or else "Sweep of ..."."""
    return sweep.mlflow.run_name or f"Sweep of {sweep.name}"


def score(candidate: Candidate) -> str:
    """Format a candidate's score with its spread, or where it halted, or else its status."""
    if (so_far := candidate.so_far) is not None:
        return f"{candidate.status} after epoch {so_far[0]:,}, at {format_number(so_far[1])}"
    if not candidate.is_scored:
        return candidate.status
    return f"{format_number(candidate.mean)}" + (
        "" if candidate.spread is None else f" ± {format_number(candidate.spread, digits=2)}"
    )


def unknown_objective(ranking: Ranking) -> str:
    """Return the sentence that says that `sweep.objective` is no metric, and what the ranking goes by instead."""
    hint = suggestion(ranking.sweep.objective or "", ranking.metric_names, listed=0)
    return (
        f"sweep.objective={ranking.sweep.objective} is none of {', '.join(ranking.metric_names)}, so the ranking "
        f"is by {ranking.objective}.{hint} Resume with another sweep.objective to rank again."
    )


def _about_a_script(ranking: Ranking) -> list[str]:
    """Return hints for a swept script: which names changed no score, and which variables could be the objective."""
    told = [
        f"{name} changed no score. The script may never use it, or may override it."
        for name in ranking.without_effect
    ]
    finished = [summary for summary in ranking.summaries.values() if summary.status == "finished"]
    if finished and (ranking.objective_is_unknown or not ranking.metric_names):
        names = ", ".join(list(finished[0].variables)[-20:]) or "none"
        told.append(f"sweep.objective can also be one of the script's top-level numeric variables: {names}.")
    return told


def sweep_sentences(ranking: Ranking) -> list[str]:
    """Return the sentences that sum up a sweep: how its trials ended, who won, and who is tied."""
    ends = Counter(ranking.statuses)
    others = "".join(f", {number:,} {status}" for status, number in ends.items() if status != "finished")
    told = [f"{ends['finished']:,} of {count(ends.total(), 'trial')} finished{others}."]
    if lost := sum(summary.seconds_lost for summary in ranking.summaries.values()):
        told[0] += f" Faults cost {duration(lost)}."
    if ranking.objective_is_unknown:
        told.append(unknown_objective(ranking))
    if ranking.sweep.script is not None:
        told += _about_a_script(ranking)
    if (best := ranking.best) is None:
        for leader in ranking.candidates[:1]:
            if (so_far := leader.so_far) is not None:
                told.append(
                    f"Leading so far: {leader.name}, with {ranking.objective} {format_number(so_far[1])} "
                    f"after epoch {so_far[0]:,}."
                )
        return told
    over = f", over {count(len(best.trials), 'trial')}" if len(best.trials) > 1 else ""
    told.append(f"Best: {best.name}, with {ranking.objective} {score(best)}{over}.")
    if tied := ranking.tied_with_best():
        more = f" and {len(tied) - 3} more" if len(tied) > 3 else ""
        told.append(
            f"The lead is within the noise. It is tied with {'; '.join(c.name for c in tied[:3])}{more}."
        )
        if (gap := ranking.gap_to_best(tied[-1])) and gap.size:
            which = "The gap" if len(tied) == 1 else "The largest of these gaps"
            size = format_number(gap.size, digits=3)
            margin = format_number(gap.margin, digits=3)
            told[-1] += (
                f" {which} in {gap.measure} is {size}, and over {count(gap.count, gap.unit)} "
                f"chance alone could give {margin}."
            )
    trial, summary = ranking.refit or (None, None)
    if trial and summary and summary.status == "finished":
        tested = metrics_line(
            {name: value for name, value in summary.metrics.items() if name.startswith("test_")}
        )
        told.append(
            f"Refitted in folder {trial.folder}: {tested or 'not scored, since there is no data.test'}."
        )
    return told


def capitalised(text: str) -> str:
    """Return the text with its first letter in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]
