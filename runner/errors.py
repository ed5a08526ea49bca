"""The exceptions that users meet."""

from __future__ import annotations

from macml.runner.codec.messages import BadInput
from macml.runner.summary import Summary

__all__ = ["BadInput", "RunFailed"]


class RunFailed(RuntimeError):
    """Raised where a command would exit with status 1: the job's own code failed, or no remedy was left.

    Args:
        cause: The message, which says why the run failed.
        summary: How the run ended, if it got as far as that. It is kept as the attribute `summary`.

    Example:

    ```python
    import macml.runner


    def build_model():
        raise ValueError("a mistake of mine")


    try:
        macml.runner.fit(build_model, [[0.0]], [0.0], overrides=["device=cpu", "mlflow.enabled=false"])
    except macml.runner.RunFailed as error:
        failure = error
    assert "a mistake of mine" in str(failure)
    assert failure.summary.status == "failed"
    ```
    """

    def __init__(self, cause: str, summary: Summary | None = None) -> None:
        """Keep the cause as the message, and the summary beside it."""
        super().__init__(cause)
        self.summary = summary
