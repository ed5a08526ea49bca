"""`macml.runner.steps`: one changed line makes a hand-written loop resumable."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Batch = TypeVar("Batch")


def steps(batches: Iterable[Batch], *state: Any) -> Iterator[tuple[int, Batch]]:
    """Number the batches of a hand-written loop as `enumerate` does, and make that loop resumable.

    Under `macml-run` the state is checkpointed between batches. After a restart, the batches that are done
    are drawn but not yielded, and the loop goes on where it was. Under plain `python` this only iterates.

    Args:
        batches: The batches of one epoch, or of the whole training.
        *state: All that the loop's body changes: models, optimizers, metrics and variables.

    Returns:
        An iterator of `(step, batch)` pairs, with the steps counted from 0.

    Raises:
        TypeError: Under `macml-run`, if a part of `state` is no model, optimizer, metric or variable.

    Example:

    ```python
    import tensorflow as tf

    import macml.runner

    total = tf.Variable(0.0)
    for step, batch in macml.runner.steps([1.0, 2.0, 3.0], total):
        total.assign_add(batch)
    assert (step, float(total)) == (2, 6.0)
    ```
    """
    libraries = getattr(sys.modules.get("macml.runner.worker.script.running.libraries"), "present", None)
    if libraries is None or libraries.has_other_backend:
        return enumerate(batches)
    return libraries.steps(batches, state)
