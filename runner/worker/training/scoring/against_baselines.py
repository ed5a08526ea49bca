"""A trained model's score beside those of the trivial and the linear answer, on the same rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from macml.callbacks.events import BaselinesScored, Notice
from macml.runner.codec.description import Description
from macml.runner.codec.outputs import as_array
from macml.runner.data.batching.batches import Batches
from macml.runner.records.metric_names import is_known, without_split
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.state.metric_directions import list_metrics
from macml.runner.worker.training.assembly.assembling import Assembly

_SMALLEST_PROBABILITY = 1e-7


def report_baselines(
    guard: Guard, parts: Assembly, metrics: Mapping[str, float], step: int, config: dict[str, Any]
) -> None:
    """Score the trivial and the linear baseline on the held-out rows, and report them beside the model's score.

    They are scored by the metric that the config chooses, and otherwise by accuracy or the mean absolute error.
    An error becomes a notice.
    """
    split, prefix = ("test", "test_") if parts.test else ("validation", "val_")
    baselines = parts.baselines
    batches = parts.test or parts.validation
    if baselines is None or batches is None:
        return
    guard.link.pulse.beat(Activity.USER_CODE)
    try:
        linear = baselines.linear or baselines.fit_linear()
        chosen = _find_chosen_metric(parts, config, {name for name in metrics if name.startswith(prefix)})
        if chosen is not None and chosen.name != baselines.metric:
            # A metric of the user's own may not take a copy, or a baseline's answers. The usual one serves then.
            with contextlib.suppress(Exception):
                scores = baselines.scores(split, linear, functools.partial(_score, chosen, parts, batches))
                guard.report(
                    BaselinesScored(step, prefix + chosen.name, metrics[prefix + chosen.name], scores)
                )
                return
        own = metrics.get(prefix + baselines.metric)
        if own is None:  # train.metrics names others.
            with tf.device("/CPU:0"):
                outputs = [as_array(parts.model(batch[0]), parts.description) for batch in batches.dataset(0)]
            truth = baselines.target.values[getattr(baselines.parts, split)]
            answers = np.concatenate(outputs)
            own = baselines.score(truth, answers)
        guard.report(BaselinesScored(step, prefix + baselines.metric, own, baselines.scores(split, linear)))
    except Exception as error:  # A comparison must not fail a finished training.
        guard.report(Notice(f"The run has no baselines: {str(error).strip()[:200]}"))


def _find_chosen_metric(parts: Assembly, config: dict[str, Any], scored: set[str]) -> Any:
    """Return the Keras metric that `sweep.objective`, `train.monitor` or else `train.metrics` puts first, or None.

    It must have given one number, under a name that says which way it improves.
    """
    names = {without_split(name) for name in scored} - {"loss"}
    usable = {one.name: one for one in list_metrics(parts.model) if one.name in names and is_known(one.name)}
    wanted = [config.get("sweep", {}).get("objective"), config["train"]["monitor"], *usable]
    return next((usable[name] for name in map(without_split, filter(None, wanted)) if name in usable), None)


def _score(metric: Any, parts: Assembly, batches: Batches, answers: np.ndarray) -> float:
    """Score a baseline's probabilities or values with a copy of the model's metric, as if the model had given them."""
    outputs = _as_model_outputs(answers.astype(np.float64), parts.description)
    with tf.device("/CPU:0"):
        copy = type(metric).from_config(metric.get_config())
        truth = np.concatenate([batch[1] for batch in batches.dataset(0).as_numpy_iterator()])
        copy.update_state(tf.constant(truth), tf.constant(outputs, tf.float32))
        return float(copy.result())


def _as_model_outputs(answers: np.ndarray, description: Description) -> np.ndarray:
    """Give probabilities or values the form of the model's own output: its shape, and logits if it gives those."""
    shape = description["output_shape"]
    has_one_class_each = description["task"] == "classification"
    if has_one_class_each and int(np.prod(shape)) == 1:
        answers = answers[:, 1:]
        has_one_class_each = False
    if description["outputs"] == "logits":
        answers = answers.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        answers = np.log(answers if has_one_class_each else answers / (1 - answers))
    return answers.reshape(len(answers), *shape)
