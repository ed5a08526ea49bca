"""Asks a model's own metric objects which way each logged value improves."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from macml.runner.records import metric_names


def find_directions(model: Any, logged_names: Iterable[str]) -> dict[str, str]:
    """Return "min" or "max" for each logged name whose direction can be told, keyed without `val_` or `test_`."""
    metrics = list_metrics(model)
    outputs = list(getattr(model, "output_names", None) or ())
    directions = {}
    for name in map(metric_names.without_split, logged_names):
        # Each value of a metric that has several is logged under the metric's name and an index.
        matching = _find_named(metrics, name) or _find_named(metrics, re.sub(r"(_\d+)+$", "", name))
        metric = max(matching, key=lambda one: len(one.name), default=None)
        own_name = name if metric is None else metric.name
        direction = _ask_metric(metric) or _guess_from_words(_strip_output_name(own_name, outputs))
        if direction is not None:
            directions[name] = direction
    return directions


def _find_named(metrics: list[Any], name: str) -> list[Any]:
    """Return the metrics that may be logged under this name, with or without an output's name in front."""
    return [metric for metric in metrics if name == metric.name or name.endswith(f"_{metric.name}")]


def list_metrics(model: Any) -> list[Any]:
    """Return the model's metrics, with those that Keras 3 gathers in one container taken out of it."""
    return [leaf for metric in model.metrics for leaf in getattr(metric, "metrics", None) or [metric]]


def _ask_metric(metric: Any) -> str | None:
    """Return the direction that a metric declares, or that its Keras class or function implies."""
    declared = getattr(metric, "_direction", None)
    if declared in ("up", "down"):
        return "max" if declared == "up" else "min"
    # Keras 2 declares none.
    definition = getattr(metric, "_fn", None) or type(metric)
    if not str(getattr(definition, "__module__", "")).startswith(("keras.", "tf_keras.")):
        return None
    class_name = getattr(definition, "__name__", type(definition).__name__)
    return _guess_from_words(re.sub(r"(?<=True)|(?<=False)", "_", class_name))


def _strip_output_name(name: str, outputs: list[str]) -> str:
    """Return a metric's name without the name of the model's output that Keras has put in front of it."""
    prefixes = [f"{output}_" for output in outputs if name.startswith(f"{output}_")]
    return name.removeprefix(max(prefixes, key=len, default=""))


def _guess_from_words(name: str) -> str | None:
    """Return "min" or "max" if the name holds a word that tells, and otherwise None."""
    if not metric_names.is_known(name):
        return None
    return "min" if metric_names.lower_is_better(name) else "max"
