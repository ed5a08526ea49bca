"""The job for the user's own code: a script, or a function."""

from __future__ import annotations

import hashlib
import secrets
import time
from pathlib import Path
from typing import Any

from macml.runner.errors import BadInput
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records.job import Job

_TRAITS = ("family", "model", "optimizer", "data", "batch_size")


def code_job(entry: str, arguments: dict[str, Any], name: str, code: bytes, overrides: list[str]) -> Job:
    """All that can be known of it beforehand is its `code`, so that is what remedies are remembered by."""
    seeds = [item.removeprefix("seed=") for item in overrides if item.startswith("seed=")]
    if seeds and not (seeds[-1].isdecimal() and int(seeds[-1]) < 2**32):
        raise BadInput(f"seed must be from 0 to 4294967295, not {seeds[-1]}.")
    seed = int(seeds[-1]) if seeds else secrets.randbelow(2**31)
    traits = dict.fromkeys(_TRAITS, f"{name}@{hashlib.sha256(code).hexdigest()[:12]}")
    job = Job(entry, {**arguments, "seed": seed}, name, traits=traits)
    return with_overrides(job, [item for item in overrides if not item.startswith("seed=")])


def new_folder() -> Path:
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}").absolute()
