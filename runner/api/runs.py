"""`train` and `predict` for Python programs. A crash ends a worker, and never the caller."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from macml.runner import launch
from macml.runner.api.notifying import Notifier
from macml.runner.api.prediction import BATCH_SIZE, predict_to_file
from macml.runner.errors import BadInput, RunFailed
from macml.runner.jobs.composition import open_hydra
from macml.runner.jobs.config_checks import existing_path
from macml.runner.jobs.config_job import claimed_job, single_run_config
from macml.runner.jobs.more_epochs import with_more_epochs
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records.job import Job
from macml.runner.records.run_folder import story_of
from macml.runner.summary import Summary

Overrides = Sequence[str] | Mapping[str, Any]


def train(overrides: Overrides = (), *, config_dir: str | None = None) -> Summary:
    """Train the model that a config describes, as the command `macml-train` does for one run.

    Args:
        overrides: The command's `KEY=VALUE` arguments, such as `["train.epochs=3"]`, `["resume=RUN_DIR"]`
            or `["like=RUN_DIR"]`, or a dict of them.
        config_dir: A folder with configs of your own, as `--config-dir` names it.

    Returns:
        The `Summary` of the finished run. Its `folder` holds the model and the report.

    Raises:
        BadInput: If a setting or the data cannot be used, where the command would exit 2.
        RunFailed: If your own code failed or no remedy was left, where the command would exit 1.
        KeyboardInterrupt: After an interrupt, once the checkpoint is saved.

    Example:

    ```python
    import macml.runner

    summary = macml.runner.train({"data": "digits", "train.epochs": 3, "mlflow.enabled": False})
    assert summary.metrics["val_accuracy"] > 0.8
    ```
    """
    notifier, items = Notifier.take_from(override_list(overrides))
    if resumed := [item for item in items if item.startswith("resume=")]:
        folder = existing_path("resume", resumed[0].removeprefix("resume="))
        return require_finished(resume(folder, [item for item in items if item not in resumed], notifier))
    return require_finished(start(items, notifier, config_dir))


def start(overrides: list[str], notifier: Notifier, config_dir: str | None = None) -> Summary:
    """Run the config that the overrides describe, which with `like=RUN_DIR` starts from that of a stored run."""
    with open_hydra(config_dir) as hydra:
        config = single_run_config(hydra, overrides)
        notifier = notifier.or_that_of(config)
        job, folder = claimed_job(hydra, config)
    return run_and_notify(job, folder, notifier)


def resume(folder: Path, overrides: list[str], notifier: Notifier | None = None) -> Summary:
    """Continue the run stored in `folder`, however it ended, with `overrides` applied to its settings."""
    stored = launch.stored_job(folder)
    epochs = [item for item in overrides if item.startswith("train.epochs=") and stored.kind.owns_its_process]
    # allow_changed_model holds for one resume, and not for every later edit.
    settings = ["checkpoint.allow_changed_model=false", *(item for item in overrides if item not in epochs)]
    job = with_overrides(stored, settings)
    if epochs:
        job = with_more_epochs(job, folder, epochs[-1].partition("=")[2])
    return run_and_notify(job, folder, notifier or Notifier(), resume=True)


def run_and_notify(job: Job, folder: Path, notifier: Notifier, **options: Any) -> Summary:
    """Run a job with these options of `launch.run`, and then the notifier, unless the run had already finished."""
    ended_before = story_of(folder).ended if notifier.command else None
    summary = launch.run(job, folder, **options)
    ended = story_of(folder).ended if ended_before else None
    if not (ended_before and ended and ended.time == ended_before.time):
        notifier(summary.status, Path(summary.folder))
    return summary


def predict(
    run: str | os.PathLike[str],
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    batch_size: int = BATCH_SIZE,
    overrides: Overrides = (),
) -> Summary:
    """Write a trained run's predictions to a file, as the command `macml-predict` does.

    The same call goes on from where an interrupted one stopped. For data in memory, use `Predictor`.

    Args:
        run: The folder of a finished run, or of a sweep for its winner.
        input: A table, an image or a folder of them, a text file, or an .npy or .npz file.
        output: A .csv file for ids, classes and probabilities or values, or an .npy file for the numbers alone.
        batch_size: How many rows to predict at a time.
        overrides: Settings, such as `["device=cpu", "data.decimal=,"]`, or a dict of them.

    Returns:
        The `Summary` of the prediction. Its `metrics` hold the number of `rows`, and the scores if the input
        holds the target.

    Raises:
        BadInput: If the run, the input, the output or a setting cannot be used.
        RunFailed: If the model's own code failed, or no remedy was left.
        KeyboardInterrupt: After an interrupt, once the progress is saved.

    Example:

    ```python
    import numpy as np

    import macml.runner

    trained = macml.runner.train(["train.epochs=1", "mlflow.enabled=false"])
    np.save("images.npy", np.zeros((5, 8, 8, 1)))

    macml.runner.predict(trained.folder, "images.npy", "probabilities.npy")
    assert np.load("probabilities.npy").shape == (5, 10)
    ```
    """
    return require_finished(
        predict_to_file(run, input, output, batch_size=batch_size, overrides=override_list(overrides))
    )


def override_list(overrides: Overrides) -> list[str]:
    """Return overrides that were given as a string, a sequence or a mapping as a list of `KEY=VALUE` strings."""
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Mapping):
        return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]
    return list(overrides)


def require_finished(summary: Summary) -> Summary:
    """Return the summary of a run that finished, or raise the exception that says why it did not."""
    if summary.status == "interrupted":
        raise KeyboardInterrupt
    if summary.exit_status == 2:
        raise BadInput(summary.cause)
    if summary.status != "finished":
        ended = story_of(Path(summary.folder)).ended
        raise RunFailed(f"{summary.cause}\n\n{ended.traceback if ended else ''}".strip(), summary)
    return summary
