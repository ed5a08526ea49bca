"""Finds the settings of a job that will have no effect, so that a line can say so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from macml.runner import machine
from macml.runner.records.job import Job, Settings

_WORKBOOKS = (".xlsx", ".xlsm")


def describe_unused_settings(job: Job) -> list[str]:
    """Return one sentence for each setting that the job has been given and cannot honour."""
    unused = [*_find_in_shared_settings(job.settings)]
    if job.kind.from_config:
        unused += _find_in_config(job.arguments)
    backend, setting = machine.chosen_backend()
    if backend != "tensorflow" and not job.kind.imports_keras_itself and job.entry != "probes":
        kind = "macml.runner.fit takes only TensorFlow and PyTorch" if job.entry == "function" else None
        unused.append(
            (setting, kind or "this kind of job always runs on TensorFlow. macml-run takes other back ends")
        )
    return [f"{setting} is not used, since {reason}." for setting, reason in unused]


def _find_in_shared_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield each setting of the supervisor that another overrides, with the reason."""
    fallback = settings.fallback
    start_with = fallback.start_with or []
    if "cpu" in start_with and settings.device == "gpu":
        yield "cpu in fallback.start_with", "device=gpu forbids it"
    elif "cpu" in start_with and "mlx" in start_with and settings.device == "auto":
        yield "mlx in fallback.start_with", "cpu is there too"
    if settings.debug and settings.monitor.hang_seconds is not None:
        yield "monitor.hang_seconds", "debug=true runs the job with no watchdog"
    if settings.debug or not fallback.enabled:
        cause = "debug=true" if settings.debug else "fallback.enabled=false"
        for name in ("max_slowdown", "max_restarts"):
            if getattr(fallback, name) is not None:
                yield f"fallback.{name}", f"{cause} takes no remedies"


def _find_in_config(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key of a config job that does not apply to its model or data, with the reason."""
    train = config.get("train", {})
    data = config.get("data", {})
    if train.get("keep") == "last":
        for name, default in (("monitor", None), ("direction", "auto")):
            if train.get(name, default) != default:
                yield f"train.{name}", "it chooses the best epoch, and train.keep is last"
    if not str(data.get("_target_")).startswith("macml."):
        return
    if train.get("linear_start") and "max_categories" not in data:  # Only tables and series have that key.
        yield "train.linear_start", "only a table or a series has a linear baseline"
    if data.get("splitter", "auto") != "auto" and not data.get("folds"):
        yield "data.splitter", "it cuts folds, and data.folds is not set"
    if data.get("validation") and data.get("folds"):
        yield "data.validation", "each fold is the validation data in its turn"
    is_a_workbook = str(data.get("path")).lower().endswith(_WORKBOOKS)
    for name in ("delimiter", "encoding") if is_a_workbook else ("sheet",):
        if data.get(name) is not None:
            yield f"data.{name}", f"data.path is {'a' if is_a_workbook else 'no'} workbook"
