"""Arrays from files, and the splitting and batching of any labelled arrays."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from macml.configs.data_types import Arrays
from macml.runner.codec.inputs import check_numbers
from macml.runner.data import tasks
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.batching.batches import Batch
from macml.runner.data.disk.array_files import read_array, read_arrays
from macml.runner.data.disk.image_files import listing_key
from macml.runner.data.source import Data, Request, fingerprint, statistics
from macml.runner.data.splits import Population, split
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home

if TYPE_CHECKING:
    import tensorflow as tf

ROLES = {
    "x": ("x", "features", "images", "inputs", "data", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "arr1"),
    "groups": ("groups", "group"),
}
PARTS = {"train": ("", "train"), "validation": ("val", "valid", "validation"), "test": ("test",)}


def find_array(arrays: dict[str, Any], role: str, part: str) -> Any:
    """Return the array whose name fits a role and a part, such as `x`, `x_train` or `train_images`, or None."""
    names = {joined for r in ROLES[role] for p in PARTS[part] for joined in (r + p, p + r)}
    found = [name for name in arrays if re.sub(r"[_\W]", "", name.lower()) in names]
    if len(found) > 1:
        raise BadInput(f"Both {found[0]} and {found[1]} could be the {part} {role}. Save only one of them.")
    return arrays[found[0]] if found else None


def load(config: Arrays, request: Request) -> Data:
    """Read inputs and targets from array files, check them, and split them into batches."""
    path = Path(config.path)
    arrays = read_arrays(path)
    for role, own in (("y", config.labels), ("groups", config.groups)):
        if own:
            arrays[role] = read_array(Path(own))
    pairs = {part: (find_array(arrays, "x", part), find_array(arrays, "y", part)) for part in PARTS}
    if any(array is None for array in pairs["train"]):
        raise BadInput(
            f"{path} holds {', '.join(arrays)}, but x and y (or x_train and y_train) are needed. "
            "Name a separate file of targets with data.labels."
        )
    pairs = {part: pair for part, pair in pairs.items() if pair[0] is not None and pair[1] is not None}
    x, first_y = pairs["train"]
    for part, (inputs, y) in pairs.items():
        if not inputs.shape or not len(inputs) or inputs.shape[:1] != y.shape[:1]:
            raise BadInput(
                f"In {path}, the {part} inputs have the shape {inputs.shape} and the targets {y.shape}."
            )
        if inputs.shape[1:] != x.shape[1:] or y.shape[1:] != first_y.shape[1:]:
            raise BadInput(f"In {path}, the {part} examples do not have the shapes of the training ones.")
        _check_once(inputs, path, part)

    target = tasks.encode_target(np.concatenate([y[:] for _, y in pairs.values()]), config.task)
    part_ends = np.cumsum([len(y) for _, y in pairs.values()])
    encoded = dict(zip(pairs, np.split(target.values, part_ends), strict=False))
    groups = find_array(arrays, "groups", "train")
    if groups is not None and groups.shape != (len(x),):
        raise BadInput(f"The groups have the shape {groups.shape}, but there are {len(x)} examples.")
    labels = None if target.labels is None else encoded["train"]
    given = {
        part: ((pairs[part][0], encoded[part]), np.arange(len(encoded[part])))
        for part in pairs
        if part != "train"
    }
    parts = split(Population(len(x), labels, None if groups is None else groups[:]), config, given)
    return Data(
        path.name,
        *batches_of_parts((x, encoded["train"]), parts, request, given, transforms=(_as_floats,)),
        fingerprint=fingerprint(*(inputs for inputs, _ in pairs.values()), target.values),
        description={"kind": "arrays", **target.description},
        num_outputs=target.size,
        train_targets=encoded["train"][parts.train],
        facts={"statistics": statistics(x, parts.train)},
    )


def _as_floats(batch: Batch, seed: tf.Tensor) -> Batch:
    """Cast a batch's inputs to float32, and give inputs of one number an axis of features."""
    import tensorflow as tf

    x = tf.cast(batch[0], tf.float32)
    return (x[:, None] if x.shape.rank == 1 else x, *batch[1:])


def _check_once(x: Any, path: Path, part: str) -> None:
    """Raise BadInput unless `x` holds finite numbers.

    A large file that passes is marked in the cache, so a restarted worker need not read it through again.
    """
    mark = cache_home() / "arrays" / f"{listing_key([str(path)])}-{part}.checked"
    if isinstance(x, np.ndarray):
        check_numbers(x, str(path))
    elif not mark.exists():
        check_numbers(x, str(path))
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
