"""What each kind of job may do. Its name is that of its module in `worker/entries/`, and is stored in `job.json`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    from_config: bool = False
    """Its arguments are a resolved config, so a resume may add epochs, and its model can predict."""
    owns_its_process: bool = False
    """The user's program: it has our stdout, may end by `os._exit`, and may call MLflow itself."""
    has_report: bool = True
    keeps_the_machine_awake: bool = True
    most_restarts: int | None = None
    """Unless `fallback.max_restarts` is set."""


ENTRIES = {
    "train": Entry(from_config=True),
    # What a script does outside `fit` is done again at each restart.
    "script": Entry(owns_its_process=True, most_restarts=10),
    "function": Entry(),
    "predict": Entry(has_report=False),
    "serve": Entry(has_report=False, keeps_the_machine_awake=False),
    "fingerprints": Entry(has_report=False),
    "probes": Entry(has_report=False),
}
