"""How a run starts or resumes: the plan of its first attempt, and what a resume checks and announces."""

from __future__ import annotations

from pathlib import Path

from macml.callbacks import events as e
from macml.callbacks.events import Notice, Report
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import MOVES, Plan, first_plan, name_of
from macml.runner.policy.remedies import parse_remedies
from macml.runner.policy.stacks import HOW_TO_GET_TENSORFLOW, ROSETTA
from macml.runner.records import checkpoint_files, remembered
from macml.runner.records.job import Job
from macml.runner.records.run_folder import read_events
from macml.runner.records.story import Story


def require_tensorflow(job: Job) -> None:
    """Raise BadInput if this kind of job runs only on TensorFlow, and that is not installed."""
    if not job.kind.imports_keras_itself and not machine.has_tensorflow():
        raise BadInput(f"This job runs on TensorFlow, which is not installed. {HOW_TO_GET_TENSORFLOW}")


def opening_plan(job: Job, report: Report) -> Plan:
    """Choose the plan of a new run's first attempt from its settings and the remembered remedies, and say why."""
    device = job.settings.device
    fallback = job.settings.fallback
    if machine.is_under_rosetta():
        report(Notice(f"{ROSETTA.text} To fix it: {ROSETTA.fix}"))
    plan = first_plan(device, parse_remedies(fallback.start_with or ()))
    if not plan.tensorflow_has_the_gpu or not fallback.enabled:
        return plan
    if fallback.start_with is None and machine.installed("tensorflow-metal") and not _will_use_torch(job):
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
                    f"Starting with {name_of(known.remedy)}, remembered from {known.day}, when it fixed "
                    f"{known.kind} with these versions. Set fallback.remember=false to start without it."
                )
            )
    return plan


def _will_use_torch(job: Job) -> bool:
    """Return whether a job is sure to run on PyTorch. A script may yet choose otherwise, so it never is."""
    return job.kind.imports_keras_itself and not job.kind.owns_its_process


def resumed_plan(job: Job, before: Job, story: Story, report: Report) -> Plan:
    """Return the plan that the run had reached, unless the user has since asked for another."""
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


def epochs_of(job: Job) -> int | None:
    """Return a config job's `train.epochs` or those that a resume has given a script, and otherwise None."""
    return job.arguments.get("train", job.arguments).get("epochs")


def check_epochs(job: Job, before: Job, story: Story, folder: Path) -> None:
    """Raise BadInput if the run cannot end after the epochs that are now asked for."""
    asked = epochs_of(job)
    planned = epochs_of(before)
    step = story.resume_point[1]
    if asked is None or planned is None or asked == planned:
        return
    has_finished = story.status == "finished"
    if not checkpoint_files.on_disk(folder):
        if has_finished:
            raise BadInput(
                f"{folder} has no checkpoint left to train on from, and training it again would overwrite its "
                "model. Start a new run."
            )
        return
    ends = [event for event in read_events(folder) if isinstance(event, e.EpochEnded) and event.step <= step]
    whole, at = (ends[-1].epoch + 1, ends[-1].step) if ends else (0, 0)
    if asked < (begun := whole + (step > at)):
        raise BadInput(
            f"This run has reached epoch {begun}, and cannot go back to train.epochs={asked}. "
            f"Ask for {begun} or more, or start a new run."
        )
    if has_finished and ends and whole < planned:
        raise BadInput(
            f"A callback, such as early stopping, ended this run in epoch {whole}, so train.epochs={asked} "
            "would train nothing more. Start a new run with more patience, or without that callback."
        )


def resume_notice(job: Job, before: Job, step: int) -> e.Notice:
    """Say where a stored run goes on. For the user's own code, only its worker can tell the step."""
    text = f"Resuming {job.name} from step {step:,}."
    if job.kind.puts_files_back:
        text = f"Running {job.name} again."
    if not step:
        text = f"There is no checkpoint to continue from, so {job.name} begins again."
    if epochs_of(job) != epochs_of(before):
        follows = ", and a schedule that scales with them follows" if job.kind.from_config else ""
        text += f" It now runs for up to {epochs_of(job)} epochs{follows}."
    return e.Notice(text)
