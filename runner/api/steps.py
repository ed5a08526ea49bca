"""`macml.runner.steps`: one changed line makes a hand-written loop resumable."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Batch = TypeVar("Batch")


def steps(batches: Iterable[Batch], *state: Any) -> Iterator[tuple[int, Batch]]:
    """`for step, batch in steps(batches, model, optimizer):` is `enumerate(batches)`, with checkpoints.

    Under `macml-run`, a restart draws the batches that are done without yielding them, and goes on where it was.
    Under `python` it only iterates.

    Args:
        batches: The batches of one epoch, or of the whole training.
        state: All that the loop's body changes: models, optimizers, metrics and variables.
    """
    libraries = getattr(sys.modules.get("macml.runner.worker.script.running.libraries"), "present", None)
    if libraries is None or libraries.has_other_backend:
        return enumerate(batches)
    return libraries.steps(batches, state)
