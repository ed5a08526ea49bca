"""`multirun` for Python programs."""

from __future__ import annotations

from pathlib import Path

from hydra.types import RunMode

from macml.runner.api.notifying import Notifier
from macml.runner.api.runs import Overrides, override_list, require_finished
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import compose, open_hydra, tidy
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.unused_overrides import tell_of_unused_overrides
from macml.runner.records.ranking import Ranking
from macml.runner.records.sweep_folder import holds_a_sweep, stored_sweep, summaries
from macml.runner.summary import Summary
from macml.runner.sweep import command


def multirun(overrides: Overrides, *, config_dir: str | None = None) -> list[Summary]:
    """Train one trial for each combination of values, as the command `macml-train -m` does.

    Args:
        overrides: The command's `KEY=VALUE` arguments, such as `["optimizer.learning_rate=1e-3,1e-2"]` or
            `["resume=SWEEP_DIR"]`, or a dict of them.
        config_dir: A folder with configs of your own, as `--config-dir` names it.

    Returns:
        The `Summary` of each trial that has begun, in the order of the ranking and with the winner's first. Trials
        that failed come last. The sweep's own folder is the parent of theirs.

    Raises:
        BadInput: If a setting or the data cannot be used.
        RunFailed: If no candidate has a score, because their trials failed.
        KeyboardInterrupt: After an interrupt, once the checkpoints are saved.

    Example:

    ```python
    import macml.runner

    trials = macml.runner.multirun(["model.units=2,64", "train.epochs=2", "mlflow.enabled=false"])
    assert trials[0].metrics["val_loss"] < trials[1].metrics["val_loss"]
    ```
    """
    notifier, items = Notifier.take_from(override_list(overrides))
    folders = []

    def on_end(status: str, folder: Path) -> None:
        folders.append(folder)
        notifier(status, folder)

    if resumed := [item for item in items if item.startswith("resume=")]:
        folder = existing_path("resume", resumed[0].removeprefix("resume="))
        if not holds_a_sweep(folder):
            raise BadInput(f"{folder} holds no sweep. To resume a single run, use macml.runner.train.")
        exit_status = command.resume(folder, [item for item in items if item not in resumed], on_end)
    else:
        with open_hydra(config_dir) as hydra:
            items = tidy(items)
            config = compose(hydra, "config", items, RunMode.MULTIRUN)
            tell_of_unused_overrides(config, items, is_sweep=True)
            notifier = notifier.or_that_of(config)
            flags = {"config_name": None, "config_dir": config_dir, "config_path": None}
            exit_status = command.start(hydra, flags, items, config, on_end=on_end)
    if exit_status > 128:
        raise KeyboardInterrupt
    return _ranked_summaries(folders[0])


def _ranked_summaries(folder: Path) -> list[Summary]:
    """Return the summaries of a sweep's trials with the winner's first, or raise the error that all have met."""
    sweep = stored_sweep(folder)
    ranking = Ranking(sweep, summaries(folder, sweep))
    ranked = [trial for candidate in ranking.candidates for trial, _ in candidate.trials]
    names = dict.fromkeys(trial.folder for trial in (ranking.winner, *ranked) if trial is not None)
    trials = [ranking.summaries[name] for name in names if name in ranking.summaries]
    failed = [trial for trial in trials if trial.status == "failed"]
    if ranking.winner is None and failed:
        require_finished(failed[0])
    return trials
