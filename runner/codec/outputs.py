"""A model's outputs as class names and probabilities, or as values in the target's own units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .description import Description, Head
from .messages import BadInput


def columns(description: Description, as_text_cell: Callable[[str], str] = str) -> list[str]:
    """Return the header of a table of predictions: the id, and each output's class, probabilities or values.

    `as_text_cell` is applied to the user's own words.
    """
    names = ["id"]
    for head in _heads(description):
        prefix = f"{head['name']}_" if head["name"] else ""
        shape = head.get("output_shape") or []
        if None in shape or ("classes" in head and len(shape) > 1):
            raise BadInput(
                f"Each output has the shape {tuple(shape)}, which fits no table. Write an .npy file."
            )
        if "classes" in head:
            names += [f"{prefix}class", *(f"{prefix}probability_{name}" for name in head["classes"])]
        elif head.get("task") == "multilabel":
            names += [f"probability_{name}" for name in head["targets"] or ()]
        else:
            names += head.get("targets") or [
                f"{prefix}output_{index}" for index in range(int(np.prod(shape)))
            ]
    return [as_text_cell(name) for name in names]


def rows(
    ids: list[str], outputs: Any, description: Description, as_text_cell: Callable[[str], str] = str
) -> list[list[Any]]:
    """Return one row of a table of predictions for each id, with the cells that `columns` names."""
    table: list[list[Any]] = [[as_text_cell(own)] for own in ids]
    for head, values in zip(_heads(description), _arrays(outputs, description), strict=True):
        flat = values.reshape(len(values), -1)
        # Through text, so that 0.1 in float32 is not written as 0.10000000149011612.
        numbers = flat.astype(str).astype(np.float64).tolist()
        names = [as_text_cell(name) for name in head.get("classes", ())]
        for row, own, best, valid in zip(
            table, numbers, flat.argmax(axis=1), ~np.isnan(flat).any(axis=1), strict=True
        ):
            row += [names[best] if valid else "", *own] if names else own
    return table


def as_array(outputs: Any, description: Description) -> np.ndarray:
    """Return a model's outputs as one array of probabilities, with a column for each class, or of values.

    Several outputs lie side by side, as in `columns`.
    """
    arrays = _arrays(outputs, description)
    return arrays[0] if len(arrays) == 1 else np.concatenate([a.reshape(len(a), -1) for a in arrays], axis=1)


def classes(description: Description) -> list[str | None] | None:
    """Return the class of each column of `as_array`, with None for a value, or None if there are no classes at all."""
    if description.get("task") == "multilabel":
        return list(description["targets"] or ())
    if not any("classes" in head for head in _heads(description)):
        return None
    names: list[str | None] = []
    for head in _heads(description):
        names += head.get("classes") or [None] * int(np.prod(head["output_shape"]))
    return names


def _heads(description: Description) -> list[Head]:
    """Return a description of each of the model's outputs. A single output has the name ""."""
    if "heads" not in description:
        head: Head = description.copy()
        head["name"] = ""
        return [head]
    meanings = description["outputs"]
    return [
        {**head, "outputs": meanings[head["name"]] if isinstance(meanings, dict) else meanings}
        for head in description["heads"]
    ]


def _arrays(outputs: Any, description: Description) -> list[np.ndarray]:
    """Return each of the model's outputs as an array of probabilities or values, in the order of the description."""
    heads = _heads(description)
    if isinstance(outputs, dict):
        outputs = (
            [outputs[head["name"]] for head in heads] if "heads" in description else list(outputs.values())
        )
    elif not isinstance(outputs, list | tuple):
        outputs = [outputs]
    return [
        _as_probabilities(np.asarray(values, np.float32), head)
        for head, values in zip(heads, outputs, strict=True)
    ]


def _as_probabilities(values: np.ndarray, head: Head) -> np.ndarray:
    """Turn one output's logits into a probability for each class or label. Values are returned as they are."""
    values = values[:, None] if values.ndim == 1 else values
    if head.get("task") == "multilabel" and head["outputs"] == "logits":
        return np.exp(-np.logaddexp(0, -values))
    if "classes" not in head:
        return values
    logits = head["outputs"] == "logits"
    if values.shape[-1] == 1:  # One unit speaks for the second of two classes.
        values = np.concatenate([np.zeros_like(values) if logits else 1 - values, values], axis=-1)
    if logits:
        values = np.exp(values - values.max(axis=-1, keepdims=True))
        values /= values.sum(axis=-1, keepdims=True)
    return values
