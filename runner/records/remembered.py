"""The store of remedies that worked, shared by all of a user's runs. Losing it costs time and nothing else."""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from macml.runner import machine
from macml.runner.policy.history import History
from macml.runner.policy.plan import Plan
from macml.runner.policy.proven import proven_remedies
from macml.runner.policy.remedies import parse_remedies
from macml.runner.records import migrations
from macml.runner.records.files import cache_home, write_json
from macml.runner.records.job import Job

EXPIRY_SECONDS = 7 * 24 * 3600
_MOST_REMEMBERED = 1000


@dataclass(frozen=True)
class Remembered:
    """A remedy that cured a job, with the stack and the job's traits for which it holds."""

    kind: str
    remedy: str
    job: str
    stack: dict[str, str]
    traits: dict[str, str]
    learnt: float
    expires: float | None

    @property
    def day(self) -> str:
        """Return the local date on which the remedy was learnt, as YYYY-MM-DD."""
        return time.strftime("%Y-%m-%d", time.localtime(self.learnt))


def store_path() -> Path:
    """Return the path of `remedies.json` in the cache."""
    return cache_home() / "remedies.json"


def unexpired() -> list[Remembered]:
    """Return all the remembered remedies that have not expired, whatever their stack."""
    return [known for known in _read() or () if known.expires is None or known.expires > time.time()]


def recall(job: Job) -> list[Remembered]:
    """Return the remembered remedies that fit this job and this machine's stack, with the moves to the CPU
    and MLX first.
    """
    fitting = [
        known
        for known in unexpired()
        if known.stack == machine.stack() and known.traits.items() <= job.traits.items()
    ]
    return sorted(fitting, key=lambda known: (known.remedy != "cpu", known.remedy != "mlx"))


def learn(job: Job, history: History, last_remedy: str | None, final: Plan) -> None:
    """Add the remedies that a finished run has proved to the store. A store that cannot be written is left alone."""
    now = time.time()
    new = [
        Remembered(
            proof.kind.value,
            proof.remedy,
            job.name,
            machine.stack(),
            {trait: job.traits[trait] for trait in proof.traits},
            now,
            now + EXPIRY_SECONDS if proof.expires else None,
        )
        for proof in proven_remedies(history, last_remedy, final)
        if set(proof.traits) <= set(job.traits)
    ]
    if new:
        with contextlib.suppress(OSError), _lock():
            if _read() is not None:
                unique = {
                    json.dumps([one.remedy, one.stack, one.traits]): one for one in (*unexpired(), *new)
                }
                _write(list(unique.values())[-_MOST_REMEMBERED:])


def forget_all() -> int:
    """Empty the store of remedies, and return how many unexpired ones it held."""
    with _lock():
        count = len(unexpired())
        _write([])
    return count


def _lock() -> filelock.BaseFileLock:
    """Return the file lock that guards the store."""
    cache_home().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(store_path().with_suffix(".lock"), timeout=10)


def _read() -> list[Remembered] | None:
    """Return the stored remedies, or None for a store of a later release, which is left alone.

    A damaged one counts as empty.
    """
    try:
        record = migrations.REMEMBERED_REMEDIES.upgrade(json.loads(store_path().read_text(encoding="utf-8")))
        found = [Remembered(**known) for known in record["lessons"]]
        parse_remedies(known.remedy for known in found)
    except migrations.LaterFormat:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return found


def _write(kept: list[Remembered]) -> None:
    """Replace the store's contents with these remedies."""
    write_json(
        store_path(),
        {"format": migrations.REMEMBERED_REMEDIES.current, "lessons": [asdict(known) for known in kept]},
    )
