"""Starts, resumes and closes a sweep."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from macml.configs.supervision import Mlflow
from macml.runner import launch, machine
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import script_job
from macml.runner.jobs.composition import compose, open_hydra, tidy
from macml.runner.jobs.config_checks import check_values
from macml.runner.jobs.swept_script import code_digest
from macml.runner.records import file_names
from macml.runner.records.job import SETTINGS, rebased
from macml.runner.records.new_folders import OF_A_SWEEP, create_folder, remove_our_gitignore
from macml.runner.records.project_paths import ProjectPaths
from macml.runner.records.ranking import Ranking, Sweep
from macml.runner.records.run_folder import locked
from macml.runner.records.secrets import Secrets
from macml.runner.records.stored_source import StoredSource
from macml.runner.records.sweep_folder import holds_a_sweep, store_sweep, stored_sweep, summaries
from macml.runner.sweep.best_again import best_again_command
from macml.runner.sweep.driver import Driver
from macml.runner.sweep.grid import group_of, key_of
from macml.runner.sweep.launching import quoted
from macml.runner.sweep.script_grid import GROUP, is_for_the_sweep, without_names
from macml.runner.tracking.mlflow.locations import absolute_uri
from macml.runner.tracking.mlflow.sweep import SweepTracker
from macml.runner.tracking.report.sweep_results import write_out_of_fold, write_results
from macml.runner.tracking.terminal.console import open_console, say
from macml.runner.tracking.terminal.sweep_closing import print_sweep_summary
from macml.runner.tracking.terminal.sweep_progress import SweepTerminal

OnEnd = Callable[[str, Path], None]
"""Is called once with the status and the folder of a sweep that has ended."""

_FOR_ONE_COMMAND = ("sweep.rerun_failed", "checkpoint.allow_changed_model")
"""A resume does not inherit these keys."""


def start(
    hydra: Hydra,
    flags: dict[str, str | None],
    overrides: list[str],
    config: DictConfig,
    script: dict[str, Any] | None = None,
    on_end: OnEnd | None = None,
) -> int:
    """Create a sweep's folder, run its trials, and return the exit status. `script` describes a swept script."""
    # `data.folds` makes a sweep without `-m`, so the folder may have been named as for a single run.
    named = {key_of(item) for item in overrides} & {"hydra.run.dir", "hydra.sweep.dir"}
    where = config.hydra.run if named == {"hydra.run.dir"} else config.hydra.sweep
    folder = Path(where.dir).expanduser().absolute()
    if holds_a_sweep(folder):
        raise BadInput(
            f"{folder} holds another sweep. Continue it with resume={folder}, or choose another folder."
        )
    flags = {name: value and _absolute_if_folder(name, value) for name, value in flags.items()}
    kept = [item for item in overrides if key_of(item) not in named]
    sweep = Sweep(uuid.uuid4().hex, "", time.time(), str(Path.cwd()), flags, kept, script=script)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    our_names = (*OF_A_SWEEP, file_names.SOURCE) if script else OF_A_SWEEP
    with create_folder(folder, "--out" if script else "hydra.sweep.dir", our_names) as place:
        store_sweep(place, sweep)
    try:
        with locked(folder):
            return _drive(hydra, config, sweep, folder, [], on_end)
    except BadInput:
        if not stored_sweep(folder).trials:
            if script is not None:
                StoredSource(folder, ProjectPaths(sweep.directory)).replace_all(None)
            for name in (file_names.MULTIRUN, file_names.SWEEP, file_names.LOCK):
                (folder / name).unlink(missing_ok=True)
            remove_our_gitignore(folder)
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()
        raise


def over_a_script(
    command: list[str],
    is_module: bool,
    swept: list[str],
    settings: list[str],
    folder: Path,
    on_end: OnEnd | None = None,
) -> int:
    """Start `macml-run --sweep`, or go on with the folder's sweep of the same command. Returns the exit status."""
    for item in swept:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*=.+", item, re.ASCII | re.DOTALL):
            raise BadInput(
                f"--sweep {item} cannot be read. Write a name and its values, as in --sweep lr=0.1,0.01."
            )
    if twice := [name for name, count in Counter(map(key_of, swept)).items() if count > 1]:
        raise BadInput(f"--sweep names {twice[0]} twice. List all its values once.")
    for item in itertools.filterfalse(is_for_the_sweep, settings):
        raise BadInput(
            f"--set does not take {key_of(item)}. It takes seed, device, train.keep, sweep.*, fallback.*, monitor.*, "
            "checkpoint.*, mlflow.*, notify.command, and Hydra's launcher and sweeper. "
            "For the script's own values, use --sweep."
        )
    overrides = tidy([*(f"{GROUP}.{item}" for item in swept), *settings])
    path = Path(script_job(command, [], is_module).arguments["script"])
    if holds_a_sweep(folder):
        before = stored_sweep(folder)
        if not (
            before.script
            and before.script["command"][1:] == command[1:]
            and Path(before.script["path"]).name == path.name
        ):
            raise BadInput(f"{folder} holds a sweep of another command. Choose another --out.")
        changes = [
            item for item in overrides if item not in before.overrides or key_of(item) in _FOR_ONE_COMMAND
        ]
        return resume(folder, changes, on_end)
    digest = code_digest(path, path.read_bytes())
    script = {
        "command": command,
        "is_module": is_module,
        "path": str(path),
        "code": digest,
        "keeps_spelling": True,
    }
    overrides.append(f"hydra.sweep.dir={quoted(folder)}")
    with open_hydra() as hydra:
        config = compose(hydra, "config", without_names(overrides), RunMode.MULTIRUN)
        return start(
            hydra,
            dict.fromkeys(("config_name", "config_dir", "config_path")),
            overrides,
            config,
            script,
            on_end,
        )


def resume(folder: Path, changes: list[str], on_end: OnEnd | None = None) -> int:
    """Go on with a stored sweep under these further overrides, and return the exit status."""
    with locked(folder):
        sweep = _reopened(folder)
        changes = tidy(changes)
        if sweep.script is not None:
            changes = [
                item if is_for_the_sweep(item) or group_of(item) == GROUP else f"{GROUP}.{item}"
                for item in changes
            ]
            if any(key_of(item) == "seed" and item not in sweep.overrides for item in changes):
                raise BadInput(
                    "seed cannot change in a sweep that has begun. sweep.repeats adds further seeds."
                )
            if any(key_of(item) == "train.keep" and item not in sweep.overrides for item in changes):
                raise BadInput("train.keep cannot change in a sweep that has begun. Start a new sweep.")
        # A key keeps its place, and the `+` that it was first given with.
        earlier = {key_of(item): item for item in sweep.overrides if key_of(item) not in _FOR_ONE_COMMAND}
        for item in changes:
            before = earlier.get(key_of(item), item)
            earlier[key_of(item)] = f"{before.partition('=')[0]}={item.partition('=')[2]}"
        sweep.overrides = list(earlier.values())
        with open_hydra(sweep.flags["config_dir"], sweep.flags["config_path"]) as hydra:
            config = compose(
                hydra,
                sweep.flags["config_name"] or "config",
                without_names(sweep.overrides) if sweep.script else sweep.overrides,
                RunMode.MULTIRUN,
            )
            here = Path.cwd()
            os.chdir(sweep.directory)  # New trials find their files where the first did.
            try:
                return _drive(hydra, config, sweep, folder, changes, on_end, shown_from=here)
            finally:
                os.chdir(here)


def log_again(folder: Path, mlflow: Mlflow) -> str | None:
    """Log a stored sweep and its trials to an MLflow store, and return what went wrong, if anything."""
    with locked(folder):
        sweep = _reopened(folder)
        sweep.mlflow = replace(mlflow, tracking_uri=absolute_uri(mlflow.tracking_uri))
        store_sweep(folder, sweep)
        tracker = SweepTracker(sweep, folder)
        tracker.start()
        ranking = Ranking(sweep, summaries(folder, sweep))
        status = "interrupted" if ranking.has_work_left else _status(ranking)
        _, mlflow_problem = _close(ranking, folder, tracker, status)
        return mlflow_problem


def _reopened(folder: Path) -> Sweep:
    """Read a stored sweep, with its paths led to the working directory if its project folder is gone."""
    sweep = stored_sweep(folder)
    if Path(sweep.directory).is_dir():
        return sweep
    old = sweep.directory
    new = str(Path.cwd())
    mlflow = replace(sweep.mlflow, tracking_uri=rebased(sweep.mlflow.tracking_uri, old, new))
    return replace(
        sweep,
        directory=new,
        flags=rebased(sweep.flags, old, new),
        mlflow=mlflow,
        script=rebased(sweep.script, old, new),
    )


def _absolute_if_folder(name: str, value: str) -> str:
    """Return the value of one of Hydra's flags, as an absolute path if it names a folder."""
    return value if name == "config_name" else str(Path(value).expanduser().absolute())


def _drive(
    hydra: Hydra,
    config: DictConfig,
    sweep: Sweep,
    folder: Path,
    changes: list[str],
    on_end: OnEnd | None,
    shown_from: Path | None = None,
) -> int:
    """Run the sweep's unfinished trials, write and print its results, and return the exit status."""
    if sweep.script is not None:
        check_values({key: OmegaConf.to_container(config)[key] for key in (*SETTINGS, "sweep", "seed")})  # type: ignore[index, call-overload]
        for trial in sweep.trials:
            launch.put_files_back(folder / trial.folder)
    sweep.objective = config.sweep.objective
    sweep.direction = config.sweep.direction
    sweep.declared = config.hydra.mode == RunMode.MULTIRUN and bool(config.hydra.sweeper.get("params"))
    chosen = Mlflow(**config.mlflow)
    uri = chosen.tracking_uri if not sweep.trials or "mlflow.tracking_uri" in map(key_of, changes) else None
    sweep.mlflow = replace(chosen, tracking_uri=absolute_uri(uri or sweep.mlflow.tracking_uri))
    console = open_console(secrets=Secrets.of_overrides(sweep.overrides))
    tracker = SweepTracker(sweep, folder)
    # Hydra writes the whole config here, secrets included, before any trial has been checked.
    multirun = folder / file_names.MULTIRUN
    earlier = multirun.read_bytes() if multirun.exists() else None
    if earlier is None:
        multirun.touch(0o600)
    with contextlib.closing(SweepTerminal(console)) as terminal, machine.kept_awake():
        driver = Driver(hydra, config, sweep, folder, terminal, tracker)
        try:
            driver.run(changes)
        except BadInput:
            if earlier is not None:
                multirun.write_bytes(earlier)
            tracker.abandon()
            raise
    ranking = Ranking(sweep, summaries(folder, sweep))
    status = "interrupted" if driver.interrupts.signal is not None else _status(ranking)
    ranking, mlflow_problem = _close(ranking, folder, tracker, status)
    os.chdir(shown_from or Path.cwd())
    rerun = best_again_command(ranking)
    print_sweep_summary(
        console, ranking, folder, rerun, tracker.tracked, mlflow_problem, driver.hopeless, driver.out_of_time
    )
    if warning := driver.grid.disagreement():
        say(console, f"\n{warning}", "bold yellow", prose=True)
    if on_end is not None:
        on_end(status, folder)
    if driver.out_of_time:
        return int(any(summary.status == "failed" for summary in ranking.summaries.values()))
    if status == "interrupted":
        return driver.interrupts.exit_status
    all_bad_input = {summary.exit_status for summary in ranking.summaries.values()} == {2}
    return 0 if status == "finished" else 2 if all_bad_input else 1


def _status(ranking: Ranking) -> str:
    """Return "finished" if every trial has finished or was pruned, and otherwise "failed"."""
    ended = [ranking.summaries.get(trial.folder) for trial in ranking.sweep.trials]
    is_done = all(summary and summary.status in ("finished", "pruned") for summary in ended)
    return "finished" if is_done else "failed"


def _close(ranking: Ranking, folder: Path, tracker: SweepTracker, status: str) -> tuple[Ranking, str | None]:
    """Bring MLflow up to date, write the results, and return them with what is wrong with MLflow."""
    sweep = ranking.sweep
    behind = tracker.behind(ranking)
    for name in behind:
        with contextlib.suppress(BadInput):
            launch.log_again(folder / name, replace(sweep.mlflow, run_name=None))
    if behind:
        ranking = Ranking(sweep, summaries(folder, sweep))
    try:
        from macml.runner.tracking.report.sweep_report import write_sweep_report

        write_results(folder, ranking)
        write_out_of_fold(folder, ranking)
        write_sweep_report(folder, ranking, status, best_again_command(ranking), tracker.tracked)
    except OSError as error:
        say(open_console(stderr=True), f"The results cannot be written to {folder}: {error.strerror}.")
    return ranking, tracker.finish(ranking, status)
