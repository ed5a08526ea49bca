"""The copy of a report that MLflow gets."""

from __future__ import annotations

import re

_PRIVATE = re.compile(r"<!--private-->.*?<!--/private-->", re.DOTALL)
_IN_PLACE_OF_PRIVATE = (
    '<p class="muted">This part may quote your data, so only the report in the run folder shows it.</p>'
)
_LINK_TO_MLFLOW = re.compile(r"<!--link-->.*?<!--/link-->", re.DOTALL)
_LINK_TO_A_TRIAL = re.compile(r'<a class="trial" href="[^"]*">(.*?)</a>', re.DOTALL)


def report_for_mlflow(page: str) -> str:
    """Return a report without the user's examples, and without the links that cannot work in MLflow's frame."""
    page = _PRIVATE.sub(_IN_PLACE_OF_PRIVATE, page)
    page = _LINK_TO_MLFLOW.sub("", page)
    return _LINK_TO_A_TRIAL.sub(r"\1", page)
