"""The plan of a run's first attempt: the user's word, the safe default, and what cured this job before."""

from __future__ import annotations

from macml.callbacks.events import Notice, Report
from macml.runner import machine
from macml.runner.policy.plan import MOVES, Plan, first_plan, name_of
from macml.runner.policy.remedy_text import parse_remedies
from macml.runner.policy.stacks import ROSETTA
from macml.runner.records import remembered
from macml.runner.records.job import Job
from macml.runner.records.story import Story


def opening_plan(job: Job, report: Report) -> Plan:
    device, fallback = job.settings.device, job.settings.fallback
    if machine.is_under_rosetta():
        report(Notice(f"{ROSETTA.text} To fix it: {ROSETTA.fix}"))
    plan = first_plan(device, parse_remedies(fallback.start_with or ()))
    if not plan.tensorflow_has_the_gpu or not fallback.enabled:
        return plan
    if fallback.start_with is None and machine.installed("tensorflow-metal"):
        plan = plan.adding("fusion_off").adding("gpu_tuning")
        report(
            Notice(
                "Starting with fusion_off, since tensorflow-metal's fused Dense kernel drops its activation, and "
                "with gpu_tuning for speed. 'fallback.start_with=[]' overrides this."
            )
        )
    for known in remembered.recall(job) if fallback.remember else ():
        may_move = (fallback.race or known.kind != "slow") and (device == "auto" or known.remedy == "mlx")
        allowed = known.remedy not in MOVES or may_move
        if allowed and plan.tensorflow_has_the_gpu and known.remedy not in plan.remedies:
            plan = plan.adding(known.remedy)
            report(
                Notice(
                    f"Starting with {name_of(known.remedy)}, remembered from {known.day}, when it cured "
                    f"{known.kind} on this stack. fallback.remember=false starts afresh."
                )
            )
    return plan


def resumed_plan(job: Job, before: Job, story: Story, report: Report) -> Plan:
    """The plan that the run had reached, unless the user has since asked for another."""
    if not story.attempts or job.settings.fallback.start_with != before.settings.fallback.start_with:
        return opening_plan(job, report)
    last = story.attempts[-1]
    if last.device == "cpu" and "cpu" not in last.remedies:
        return opening_plan(job, report)
    plan = last.plan
    if (answer := last.answer) is not None:  # The run stopped before the attempt that was to try this.
        plan = story.attempts[-2].plan if set(MOVES) & set(answer.taken_back) else plan
        for remedy in answer.taken_back:
            plan = plan.without(remedy)
        for remedy in answer.remedies:
            plan = plan.adding(remedy)
    return first_plan(job.settings.device, plan.remedies)
