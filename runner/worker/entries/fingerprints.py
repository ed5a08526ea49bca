"""The job that a sweep's resume runs first: load the data of some configs, and say what each holds now."""

from __future__ import annotations

from typing import Any

from macml.callbacks.events import DataLoaded
from macml.callbacks.keras_compat import start_afresh
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.training.assembly.assembling import load_data


def run(arguments: dict[str, Any], guard: Guard) -> None:
    """Load the data of each config, and report its fingerprint."""
    for config in arguments["configs"]:
        start_afresh(config["seed"])
        data = load_data(config)
        guard.report(DataLoaded(data.name, data.fingerprint))
