"""The exceptions that users meet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from macml.runner.codec.messages import BadInput

if TYPE_CHECKING:
    from macml.runner.records.story import Summary

__all__ = ["BadInput", "RunFailed"]


class RunFailed(RuntimeError):
    """From the Python API: the job's own code failed, or no remedy was left."""

    def __init__(self, cause: str, summary: Summary | None = None) -> None:
        super().__init__(cause)
        self.summary = summary
