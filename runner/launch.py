"""Runs one job in its folder: the supervisor, with the terminal and MLflow reading its events."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console

from macml.callbacks.events import Notice, Report
from macml.configs.supervision import Mlflow
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.records.job import Job
from macml.runner.records.run_folder import holds_a_run, locked, read_events, store_job, stored_job, story_of
from macml.runner.records.story import Summary
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.opening_plan import opening_plan, resumed_plan
from macml.runner.supervisor.supervise import Supervisor
from macml.runner.supervisor.workers import Workers
from macml.runner.tracking.mlflow.locations import absolute_uri
from macml.runner.tracking.mlflow.owners import for_own_runs
from macml.runner.tracking.mlflow.thread import MlflowThread
from macml.runner.tracking.terminal.closing import print_summary
from macml.runner.tracking.terminal.console import open_console
from macml.runner.tracking.terminal.run_progress import Terminal

__all__ = ["View", "log_again", "run", "stored_job"]


@dataclass(frozen=True)
class View:
    """What is shown of a run."""

    console: Console = field(default_factory=open_console)
    sentences: bool = True
    """Faults, remedies, notices and the user's own output."""
    progress: bool = True
    summary: bool = True
    readers: Sequence[Report] = ()
    """Further readers of the events. They must return at once."""


def run(
    job: Job,
    folder: Path,
    *,
    resume: bool = False,
    view: View | None = None,
    workers: Workers | None = None,
    interrupts: Interrupts | None = None,
) -> Summary:
    """A series of runs may share `workers` and `interrupts`. Raises BadInput if the folder cannot be had."""
    folder, is_script = folder.absolute(), job.kind.owns_its_process
    # A script's stdout is its own.
    view = view or (View(open_console(stderr=True), progress=False) if is_script else View())
    with contextlib.ExitStack() as held:
        held.enter_context(locked(folder))
        if holds_a_run(folder) and not resume:
            raise BadInput(f"{folder} holds another run. Choose a new folder, or go on with resume={folder}.")
        before = stored_job(folder) if resume else None
        job = _with_its_store(job, before)
        try:
            store_job(folder, job)
            journal = held.enter_context(contextlib.closing(Journal(folder, view.readers)))
        except OSError as error:
            raise BadInput(
                f"Cannot write to {folder}: {error.strerror}. Make room, or choose another folder."
            ) from None
        interrupts = interrupts or held.enter_context(Interrupts())
        if workers is None:
            environment = for_own_runs() if is_script else None
            workers = Workers(shares_stdout=is_script, environment=environment)
            held.callback(workers.close)
        held.enter_context(machine.kept_awake())
        if journal.story.started is None:
            before = None  # It was stored, and never begun.
        with _shown(job, journal, view):
            mlflow_problem = _supervise(
                job, before, journal, Supervisor(job, journal, workers, interrupts), interrupts
            )
        if view.summary:
            print_summary(view.console, journal.story, folder, mlflow_problem)
        return journal.story.summary(str(folder))


def log_again(folder: Path, mlflow: Mlflow) -> str | None:
    """Log a run folder, however it ended, to a store. Returns what went wrong, if anything."""
    job = stored_job(folder)
    store = replace(mlflow, enabled=True, run_name=mlflow.run_name or job.settings.mlflow.run_name)
    job = _with_its_store(replace(job, settings=replace(job.settings, mlflow=store)), None)
    with locked(folder), contextlib.closing(Journal(folder)) as journal:
        if journal.story.started is None:
            raise BadInput(f"{folder} has nothing to log yet. Start it with resume={folder}.")
        store_job(folder, job)
        _write_report(job, journal)
        thread = MlflowThread(job, folder, read_events(folder), journal.publish)
        thread.start()
        return thread.finish(give_up=lambda: False)


def _with_its_store(job: Job, before: Job | None) -> Job:
    """Fix the MLflow store at launch, so that a resume from another folder finds the same one."""
    uri = job.settings.mlflow.tracking_uri or (before and before.settings.mlflow.tracking_uri)
    mlflow = replace(job.settings.mlflow, tracking_uri=absolute_uri(uri or None))
    return replace(job, settings=replace(job.settings, mlflow=mlflow))


def _shown(job: Job, journal: Journal, view: View) -> contextlib.AbstractContextManager[object]:
    if not view.sentences:
        return contextlib.nullcontext()
    past = story_of(journal.folder)
    terminal = Terminal(view.console, past, progress=view.progress, live=not job.settings.debug)
    journal.readers.append(terminal)
    return contextlib.closing(terminal)


def _supervise(
    job: Job, before: Job | None, journal: Journal, supervisor: Supervisor, interrupts: Interrupts
) -> str | None:
    """Returns what is wrong with MLflow, if anything."""
    folder, story, mlflow = journal.folder, journal.story, None
    if job.settings.mlflow.enabled:
        mlflow = MlflowThread(job, folder, read_events(folder), journal.publish)
        journal.readers.append(mlflow)
    nothing_to_do = before is not None and story.status == "finished" and _epochs(job) == _epochs(before)
    if nothing_to_do:
        journal.publish(
            Notice(
                "This run has finished." + " To train on, add a larger train.epochs." * (job.kind.from_config)
            )
        )
    else:
        supervisor.announce()
    if mlflow is not None:
        mlflow.start()
        if job.kind.owns_its_process:
            mlflow.wait_for_a_new_store()
    if before is None:
        supervisor.run(opening_plan(job, journal.publish))
    elif not nothing_to_do:
        _announce_resume(job, before, journal)
        supervisor.run(resumed_plan(job, before, story, journal.publish))
    _write_report(job, journal)
    if mlflow is None:
        return None
    was_interrupted = interrupts.signal is not None
    return mlflow.finish(give_up=lambda: interrupts.insisted if was_interrupted else bool(interrupts.signal))


def _write_report(job: Job, journal: Journal) -> None:
    if not job.kind.has_report:
        return
    try:
        from macml.runner.tracking.report.run_report import write_report

        write_report(job, journal.folder, read_events(journal.folder))
    except Exception as error:  # The run's result stands without it.
        journal.publish(Notice(f"report.html could not be written: {error}"))


def _epochs(job: Job) -> int | None:
    return job.arguments.get("train", {}).get("epochs")


def _announce_resume(job: Job, before: Job, journal: Journal) -> None:
    text = f"Resuming {job.name} from step {journal.story.resume_point[1]:,}."
    if _epochs(job) != _epochs(before):
        text += f" It now runs for {_epochs(job)} epochs, and a schedule that scales with them follows."
    journal.publish(Notice(text))
