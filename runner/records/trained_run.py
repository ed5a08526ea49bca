"""What a finished run offers to the jobs that use its model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from macml.runner.codec.description import Description
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.ranking import Ranking
from macml.runner.records.run_folder import holds_a_run, stored_job
from macml.runner.records.script_model import describe_script_model
from macml.runner.records.sweep_folder import holds_a_sweep, stored_sweep, summaries

SAVED = "macml.runner.models.saved.build"


def run_in(folder: Path) -> Path:
    """Return the run folder that `folder` stands for: itself or, for a sweep, its winner's."""
    if not holds_a_sweep(folder):
        return folder
    sweep = stored_sweep(folder)
    if (winner := Ranking(sweep, summaries(folder, sweep)).winner) is None:
        raise BadInput(
            f"The sweep in {folder} has no winner yet. Finish it with: macml-train resume={folder}"
        )
    return folder / winner.folder


def description_of(folder: Path) -> Description | None:
    """Return a run's `inputs.json`: how its model takes its inputs, and what its outputs mean.

    A script's run has none.
    """
    file = folder / file_names.INPUTS
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else None


def description_for_predicting(folder: Path) -> Description:
    """Return how the model of a run or an export takes its inputs. A script's takes arrays. Raises BadInput."""
    if holds_a_run(folder) and not stored_job(folder).kind.from_config:
        return describe_script_model(folder)
    try:
        return json.loads((folder / file_names.INPUTS).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{folder / file_names.INPUTS} cannot be read ({error}). Restore it from a copy."
        ) from None


def earlier_run(config: Mapping[str, Any]) -> Path | None:
    """Return the folder of the run that this config trains further, or None if there is none."""
    model = config["model"]
    return Path(model["path"]) if model["_target_"] == SAVED and Path(model["path"]).is_dir() else None


def own_modules(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the user's modules in which the layers of a config's model are found."""
    model = config["model"]
    if model["_target_"].startswith("macml."):
        return list(model.get("imports", ()))
    return [model["_target_"].rpartition(".")[0]]
