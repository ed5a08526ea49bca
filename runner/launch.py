"""Runs one job in its folder: the supervisor, with the terminal and MLflow reading its events."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console

from macml.callbacks.events import Notice, Report, RunEnded
from macml.configs.supervision import Mlflow
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.records import checkpoint_files, file_names
from macml.runner.records.files import replacing
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.new_folders import OF_A_RUN, OF_A_SCRIPT, create_folder, remove_unused
from macml.runner.records.run_folder import holds_a_run, locked, read_events, store_job, stored_job, story_of
from macml.runner.records.secrets import Secrets
from macml.runner.records.story import Summary
from macml.runner.supervisor import redirected_stdout
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.journal_damage import JournalDamage
from macml.runner.supervisor.process import Workers
from macml.runner.supervisor.redirected_stdout import RedirectedStdout
from macml.runner.supervisor.script_command import ScriptCommand
from macml.runner.supervisor.script_files import ScriptFiles
from macml.runner.supervisor.script_run import ScriptRun
from macml.runner.supervisor.starting import (
    check_epochs,
    epochs_of,
    opening_plan,
    require_tensorflow,
    resume_notice,
    resumed_plan,
)
from macml.runner.supervisor.supervise import Supervisor
from macml.runner.supervisor.unused_settings import describe_unused_settings
from macml.runner.tracking.mlflow.locations import absolute_uri
from macml.runner.tracking.mlflow.owners import for_own_runs
from macml.runner.tracking.mlflow.thread import MlflowThread
from macml.runner.tracking.terminal.closing import print_summary
from macml.runner.tracking.terminal.console import open_console
from macml.runner.tracking.terminal.run_progress import Terminal

__all__ = ["View", "log_again", "prune", "put_files_back", "run", "stored_job"]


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
    files: Mapping[str, bytes] | None = None,
    pause_at: int | None = None,
    later: Callable[[Callable[[], object]], object] | None = None,
) -> Summary:
    """Run a job in its folder, or go on with it there, and return its summary.

    A series of runs may share `workers` and `interrupts`. `files` are what the worker needs in the folder.

    A job that is given `pause_at` ends as "paused" after so many epochs. `later` is handed the writing of the report
    and the last of MLflow, which then need not hold up the next run.

    Raises BadInput, and leaves all as it was, if the folder cannot be had or the run in it cannot go on.
    """
    folder = folder.absolute()
    is_script = job.kind.owns_its_process
    require_tensorflow(job)
    # A script's stdout is its own.
    view = view or (View(open_console(stderr=True), progress=False) if is_script else View())
    files = files or {}
    if not (resume or holds_a_run(folder)):
        with create_folder(folder, "folder", OF_A_SCRIPT if job.kind.puts_files_back else OF_A_RUN) as place:
            _store(place, job, files)
        files = {}
    with contextlib.ExitStack() as held:
        held.enter_context(locked(folder))
        before = stored_job(folder)
        if not (resume or _is_unstarted(folder, job, before)):
            raise BadInput(
                f"{folder} holds another run. Choose a new folder, or continue that run with resume={folder}."
            )
        job = _with_its_store(job, before)
        command = ScriptCommand(job, before, folder, story_of(folder)) if job.kind.puts_files_back else None
        try:
            journal = Journal(folder, view.readers, Secrets.of_job(job))
            held.callback(journal.close)
            # The worker may yet refuse to go on, and then the stored job must be as it was.
            if not (_may_be_refused(job, before) and _has_begun(journal)):
                _store(folder, job, files)
        except OSError as error:
            if not resume:
                remove_unused(folder, file_names.EVENTS, file_names.HYDRA, file_names.CALL, file_names.JOB)
            raise BadInput(
                f"Cannot write to {folder}: {error.strerror}. Make room, or choose another folder."
            ) from None
        interrupts = interrupts or held.enter_context(Interrupts())
        stdout = _redirected_stdout(job)
        if stdout is not None:
            held.callback(stdout.close)
        if workers is None:
            workers = _workers_for(job, stdout)
            held.callback(workers.close)
        if job.kind.keeps_the_machine_awake:
            held.enter_context(machine.kept_awake())
        script = ScriptRun(job, folder, journal.story, journal.publish, command, stdout) if command else None
        supervisor = Supervisor(job, journal, workers, interrupts, pause_at, script)
        with _shown(job, journal, view):
            resumed = before if _has_begun(journal) else None
            close = _supervise(job, resumed, journal, supervisor, interrupts)
            if later is not None:
                summary = journal.story.summary(str(folder))
                later(functools.partial(_close_within, held.pop_all(), close))
                return summary
            mlflow_problem = close()
        if view.summary:
            print_summary(view.console, journal.story, folder, mlflow_problem)
        return journal.story.summary(str(folder))


def _shares_our_stdout(job: Job) -> bool:
    """Return whether the job writes to standard output itself. A trial's output passes through its sweep."""
    return job.kind.owns_its_process and SWEEP_TAG not in job.tags


def _redirected_stdout(job: Job) -> RedirectedStdout | None:
    """Return the file behind standard output, if it counts as one of the script's."""
    is_scripts = _shares_our_stdout(job) and not job.settings.debug
    return RedirectedStdout() if is_scripts and redirected_stdout.is_a_file_of_its_own() else None


def _workers_for(job: Job, stdout: RedirectedStdout | None) -> Workers:
    """Return a source of workers for a run that shares none."""
    if not job.kind.owns_its_process:
        return Workers(for_a_script=job.kind.imports_keras_itself)
    descriptor = stdout.descriptor if stdout else redirected_stdout.STDOUT
    shared_stdout = descriptor if _shares_our_stdout(job) else None
    return Workers(for_a_script=True, shared_stdout=shared_stdout, environment=for_own_runs())


def _store(folder: Path, job: Job, files: Mapping[str, bytes]) -> None:
    """Write the job, and the files that its worker needs, into the run folder."""
    for name, content in files.items():
        with replacing(folder / name, private=True) as scratch:
            scratch.write_bytes(content)
    store_job(folder, job)


def _is_unstarted(folder: Path, job: Job, stored: Job) -> bool:
    """Return whether the folder was made for this very job, and nothing has run in it."""
    is_same = json.dumps(stored.arguments) == json.dumps(job.arguments)
    return is_same and not any((folder / name).exists() for name in (file_names.EVENTS, file_names.SUMMARY))


def _may_be_refused(job: Job, before: Job) -> bool:
    """Return whether a resume must leave no trace until its worker has accepted the checkpoint."""
    return job.kind.from_config or epochs_of(job) != epochs_of(before)


def _has_begun(journal: Journal) -> bool:
    """Return whether an earlier command has started the run."""
    return journal.story.started is not None or bool(checkpoint_files.on_disk(journal.folder))


def log_again(folder: Path, mlflow: Mlflow) -> str | None:
    """Log a run folder, however it ended, to a store. Returns what went wrong, if anything."""
    job = stored_job(folder)
    store = replace(mlflow, enabled=True, run_name=mlflow.run_name or job.settings.mlflow.run_name)
    job = _with_its_store(replace(job, settings=replace(job.settings, mlflow=store)), None)
    with locked(folder), contextlib.closing(Journal(folder, secrets=Secrets.of_job(job))) as journal:
        if journal.story.ended is None and (finding := JournalDamage(folder, journal.story).finding):
            raise BadInput(f"In {folder}, {finding} Repair the run first, with resume={folder}.")
        if journal.story.started is None:
            raise BadInput(f"{folder} has nothing to log yet. Start it with resume={folder}.")
        store_job(folder, job)
        _write_report(job, journal)
        return _log(job, journal)


def prune(folder: Path) -> Summary:
    """End a trial of a sweep where it has paused. It keeps its checkpoint, and can still be resumed."""
    job = stored_job(folder)
    with locked(folder), contextlib.closing(Journal(folder, secrets=Secrets.of_job(job))) as journal:
        journal.publish(RunEnded("pruned", 0))
        _write_report(job, journal)
        if job.settings.mlflow.enabled:
            _log(job, journal)  # The sweep's end catches the store up, or says that it cannot.
        return journal.story.summary(str(folder))


def put_files_back(folder: Path) -> None:
    """Take the files of a killed trial out of the user's directory."""
    if (folder / file_names.UNDO).exists():
        with locked(folder):
            ScriptFiles(stored_job(folder), folder, story_of(folder), lambda event: None).close("interrupted")


def _log(job: Job, journal: Journal) -> str | None:
    """Bring the run's MLflow store up to date, and return what went wrong, if anything."""
    thread = MlflowThread(job, journal.folder, read_events(journal.folder), journal.publish)
    thread.start()
    return thread.finish(give_up=lambda: False)


def _with_its_store(job: Job, before: Job | None) -> Job:
    """Fix the MLflow store at launch, so that a resume from another folder finds the same one."""
    uri = job.settings.mlflow.tracking_uri or (before and before.settings.mlflow.tracking_uri)
    mlflow = replace(job.settings.mlflow, tracking_uri=absolute_uri(uri or None))
    return replace(job, settings=replace(job.settings, mlflow=mlflow))


def _shown(job: Job, journal: Journal, view: View) -> contextlib.AbstractContextManager[object]:
    """Return a block within which the terminal shows the run's events, if the view asks for that."""
    if not view.sentences:
        return contextlib.nullcontext()
    past = story_of(journal.folder)
    terminal = Terminal(view.console, past, progress=view.progress, live=not job.settings.debug)
    journal.readers.append(terminal)
    return contextlib.closing(terminal)


def _supervise(
    job: Job, before: Job | None, journal: Journal, supervisor: Supervisor, interrupts: Interrupts
) -> Callable[[], str | None]:
    """Run the attempts. Returns a function that closes the run's records and says what is wrong with MLflow."""
    folder = journal.folder
    story = journal.story
    mlflow = None
    was_paused = story.status == "paused"
    if before is not None:
        check_epochs(job, before, story, folder)
    if job.settings.mlflow.enabled:
        mlflow = MlflowThread(job, folder, read_events(folder), journal.publish, _import_the_report)
        journal.readers.append(mlflow)

    def go_ahead(step: int | None) -> None:
        if mlflow is not None:
            mlflow.start()
        if before is not None and _may_be_refused(job, before):
            store_job(folder, job)
        if before is not None and step is not None and not (was_paused and step):
            journal.publish(resume_notice(job, before, step))

    if before is not None and story.status == "finished" and epochs_of(job) == epochs_of(before):
        more = " To train on, add a larger train.epochs." * (job.entry in ("train", "script"))
        journal.publish(Notice(f"This run has finished.{more} {supervisor.damage.finding or ''}".strip()))
        go_ahead(None)
    else:
        if before is not None and _may_be_refused(job, before):
            journal.hold(go_ahead)
        supervisor.announce()
        if finding := supervisor.damage.finding:
            journal.publish(Notice(f"{finding} What it lacks is lost to the report, but no checkpoint is."))
        if not journal.is_held:
            on_disk = checkpoint_files.on_disk(folder)
            go_ahead(max((at for at in on_disk if finding or at <= story.resume_point), default=(0, 0))[1])
        report = journal.publish
        for sentence in describe_unused_settings(job):
            report(Notice(sentence))
        supervisor.run(
            opening_plan(job, report) if before is None else resumed_plan(job, before, story, report)
        )

    def close() -> str | None:
        if story.status != "paused":
            _write_report(job, journal)
        if mlflow is None:
            return None
        was_interrupted = interrupts.signal is not None
        return mlflow.finish(
            give_up=lambda: interrupts.insisted if was_interrupted else bool(interrupts.signal)
        )

    return close


def _close_within(held: contextlib.ExitStack, close: Callable[[], object]) -> None:
    """Call `close`, and then release the run's lock and all else that `held` holds."""
    with held:
        close()


def _import_the_report() -> None:
    """While the worker trains, since Matplotlib would add a second to the end of the run."""
    with contextlib.suppress(Exception):  # Writing the report meets the same error, and says so.
        importlib.import_module("macml.runner.tracking.report.run_report")


def _write_report(job: Job, journal: Journal) -> None:
    """Write `report.html` if this kind of job has one. A failure costs only a notice."""
    if not (job.kind.has_report and holds_a_run(journal.folder)):
        return
    try:
        from macml.runner.tracking.report.run_report import write_report

        write_report(job, journal.folder, read_events(journal.folder))
    except Exception as error:  # The run's result stands without it.
        journal.publish(Notice(f"report.html could not be written: {error}"))
