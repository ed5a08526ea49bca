"""New data for the model of an earlier run: read with that run's encoding, and numbered by its classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from macml.runner.codec.description import Description
from macml.runner.codec.reading import Reading
from macml.runner.codec.text_cells import folded
from macml.runner.data.batching.batches import Batch
from macml.runner.data.source import Data
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

_SOURCES = ("table", "series", "text")
_MOST_NAMES = 10
_NEW_HEAD = "To fit the model to these instead, set model.new_head=true."


def settings_as_trained(node: dict[str, Any], trained: Description, new_head: bool) -> dict[str, Any]:
    """Return the `data` config, with the earlier run's value for each key that shapes the model's inputs."""
    kind = trained["kind"]
    encoding = trained.get("encoding", {})
    source = node["_target_"].removeprefix("macml.runner.data.").removesuffix(".load")
    if source != kind and (source in _SOURCES or kind in _SOURCES):
        fix = f"data={kind}" if kind in _SOURCES else f"a source of {kind}"
        raise BadInput(f"The run of model.path was trained on {kind} data, and this is not. Choose {fix}.")
    shaping: dict[str, Any] = {
        key: encoding[key] for key in ("window", "length", "lowercase") if key in encoding
    }
    if "horizon" in encoding and not new_head:
        shaping["horizon"] = encoding["horizon"]
    if kind == source == "images":
        *size, channels = trained["inputs"]["shape"]
        shaping |= {"size": size, "channels": channels}
    if changed := [f"data.{key}={value}" for key, value in shaping.items() if node[key] not in (None, value)]:
        tell(f"Using {', '.join(changed)}, as the run of model.path did.")
    if source in _SOURCES:
        reading = Reading.of_run(encoding)
        shaping |= {"format": reading.format, "date_format": node["date_format"] or reading.said.date_format}
        shaping["missing"] = reading.said.missing if node.get("missing") is None else node["missing"]
    if node.get("task") == "auto" and trained["task"] in ("classification", "regression") and not new_head:
        shaping["task"] = trained["task"]
    return node | shaping


def with_outputs_as_trained(data: Data, trained: Description) -> Data:
    """Return the data with its classes numbered as the earlier run's were.

    Raise BadInput, with what differs, if that run's outputs do not fit the data's targets.
    """
    now = data.description
    if _describe_targets(now) != _describe_targets(trained):
        raise BadInput(
            f"The run of model.path predicts {_describe_targets(trained)}, "
            f"but this data has {_describe_targets(now)}. {_NEW_HEAD}"
        )
    classes = trained.get("classes")
    if classes is None or classes == now["classes"]:
        return data
    numbers = {folded(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}
    order = np.array([numbers.get(name, numbers.get(folded(name), -1)) for name in now["classes"]], np.int32)
    absent = [name for number, name in enumerate(classes) if number not in order]
    if new := [name for name, number in zip(now["classes"], order, strict=True) if number < 0]:
        lacks = f", and lacks {_listed(absent)}" if absent else ""
        raise BadInput(
            f"This data has classes that the run of model.path does not know: {_listed(new)}{lacks}. {_NEW_HEAD}"
        )
    if absent:
        tell(
            f"This data has no example of {_listed(absent)}. The model keeps all of its {len(classes):,} classes."
        )
    return _renumbered(data, order, classes)


def _describe_targets(description: Description) -> str:
    """Say in a few words what a model predicts, such as "classes" or "the values price", for comparison and messages."""
    if description["task"] == "several":
        heads = description["heads"]
        each = sorted(f"{head['name']} ({', '.join(head.get('classes', ['values']))})" for head in heads)
        return f"the outputs {', '.join(each)}"
    if description["task"] == "regression":
        return f"the values {', '.join(description.get('targets') or ['of an array'])}"
    if description["task"] == "multilabel":
        return f"the labels {', '.join(description['targets'] or ())}"
    return "classes" if "classes" in description else "no targets"


def _listed(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    shown = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        return f"{shown} and {len(names) - _MOST_NAMES:,} more"
    return shown


def _renumbered(data: Data, order: np.ndarray, classes: list[str]) -> Data:
    """Return the data with each class number `n` replaced by `order[n]`, in its batches, targets and baselines."""

    def renumber(batch: Batch) -> Batch:
        """Replace each class number in a batch's targets with the earlier run's number."""
        import tensorflow as tf

        return (batch[0], tf.gather(order, batch[1]), *batch[2:])

    description = data.description | {"classes": classes}
    baselines = data.baselines
    if baselines is not None:
        target = dataclasses.replace(
            baselines.target, values=order[baselines.target.values], size=len(classes)
        )
        past = baselines.past
        if past is not None and past.last is not None:
            past = dataclasses.replace(past, last=order[past.last])
        baselines = dataclasses.replace(baselines, target=target, past=past)
    return dataclasses.replace(
        data,
        train=data.train.mapped(renumber),
        validation=data.validation and data.validation.mapped(renumber),
        test=data.test and data.test.mapped(renumber),
        description=description,
        num_outputs=len(classes),
        train_targets=None if data.train_targets is None else order[data.train_targets],
        baselines=baselines,
    )
