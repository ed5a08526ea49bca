"""The last lines on the screen: how the run ended, where things are and, at the very end, the cause."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console

from macml.callbacks.events import Tracked
from macml.runner.records import baseline_scores, file_names
from macml.runner.records.run_folder import our_file
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.epochs import Learning
from macml.runner.tracking.loading_code import loading_lines_of_run
from macml.runner.tracking.mlflow.locations import run_link, ui_command
from macml.runner.tracking.terminal.console import open_console, say

_STYLES = {"finished": "bold green", "failed": "bold red", "interrupted": "bold yellow"}


def _relative(path: Path) -> Path:
    """Return a path relative to the working directory if it lies inside that, or else unchanged."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def short_path(path: Path) -> str:
    """Return a path as it is pasted into a shell: relative where it can be, and quoted where it must be."""
    return shlex.quote(str(_relative(path)))


def print_summary(console: Console, story: Story, folder: Path, mlflow_problem: str | None) -> None:
    """Print how a run ended: its outcome, its metrics, where its files are, how to go on, and last any cause
    of failure.
    """
    finished = story.status == "finished"
    resume = f"macml-train resume={short_path(folder)}"
    can_go_on = (folder / file_names.JOB).exists() and (
        story.trust.saved or story.status in ("interrupted", "killed")
    )
    if (
        story.status == "interrupted"
        and not story.trust.places
        and any(each.steps_done for each in story.attempts)
    ):
        resume = "There is no checkpoint, so a new start begins at the first step."
    say(console, "")
    say(console, sentences.outcome_sentence(story), _STYLES.get(story.status, ""))
    report = our_file(folder, file_names.REPORT)
    model = our_file(folder, file_names.MODEL)
    needs_code = loading_lines_of_run(story, model) is not None
    rows = {
        "Metrics": sentences.metrics_line(story.metrics) if finished else None,
        "Baselines": finished and story.baselines and baseline_scores.scores_line(story.baselines),
        "Epochs": finished and Learning.of_fit(story).length_sentence,
        "Verified": sentences.verified_sentence(story) if finished else None,
        "Faults": _list_faults(story),
        "Folder": short_path(folder),
        "Report": short_path(report) if report.exists() else None,
        "Plan": finished and (line := sentences.start_with_line(story)) and shlex.quote(line),
        "Loading": needs_code
        and f"Outside macml, load {model.name} with the code in the report, to avoid this GPU's faults.",
        "Resume": resume if can_go_on and not finished else None,
    }
    print_rows(console, rows | mlflow_rows(story.tracked, mlflow_problem, folder))
    print_rows(console, {"Next": finished and story.exported and model.exists() and _next_command(folder)})
    if finished and story.baselines and (lost := baseline_scores.loss_sentence(story.baselines)):
        say(console, f"\n{lost}", "bold yellow")
    print_cause(story)


def _list_faults(story: Story) -> str:
    """Return each kind of fault that the run met, with its count. An error in the user's code is not one."""
    kinds = Counter(one.fault.kind for one in story.attempts if one.fault and not one.was_the_users_fault)
    return ", ".join(f"{kind} ({times:,} times)" if times > 1 else kind for kind, times in kinds.items())


def _next_command(folder: Path) -> str:
    """Return the command that puts a finished run's model to use."""
    if (folder / file_names.INPUTS).exists():
        return predict_command(folder)
    return f"macml export {short_path(folder)} exported-model"


def predict_command(folder: Path) -> str:
    """Return the command that predicts with the model of a run or a sweep, with a placeholder for the input."""
    return f"macml-predict run={short_path(folder)} input=FILE output=predictions.csv"


def mlflow_rows(tracked: Tracked | None, problem: str | None, folder: Path) -> dict[str, str]:
    """Return the summary's rows about MLflow: how to open the run in its UI, or how to catch a store up that
    is behind.
    """
    if problem is not None:
        catch_up = f"macml-train log={short_path(folder)}"
        return {"MLflow": f"is behind ({problem}). Nothing is lost. To catch it up: {catch_up}"}
    if tracked is None:
        return {}
    command = ui_command(tracked.tracking_uri)
    link = run_link(tracked)
    return {"MLflow": command, "then open": link} if command else {"MLflow": link}


def print_rows(console: Console, rows: Mapping[str, object]) -> None:
    """Print each label with its value, aligned, and skip the empty ones."""
    for label, value in rows.items():
        if value:
            say(console, f"  {label:<10} {value}")


def print_cause(story: Story) -> None:
    """Print to stderr why a run did not finish, with the traceback if there is one."""
    if story.ended is None or not story.ended.cause:
        return
    errors = open_console(stderr=True)
    cause = story.ended.cause
    traceback = story.ended.traceback
    say(errors, "")
    # A cause that only repeats the exception would push the traceback off the last line for nothing.
    if cause.rstrip(".").casefold() not in traceback.casefold():
        say(errors, cause, "bold red")
    if traceback:
        say(errors, traceback.rstrip())
