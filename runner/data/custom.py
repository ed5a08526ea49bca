"""The user's own function: arrays to split, one stream, or a dict of `train`, `validation` and `test`."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from macml.configs.data_types import CustomData
from macml.configs.spelling import suggestion
from macml.configs.training_types import Train
from macml.runner.codec.description import Description, Head
from macml.runner.data import tasks
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.batching.batches import Batch, Batches
from macml.runner.data.batching.foreign import as_batches, as_columns, is_stream
from macml.runner.data.instantiation import instantiate, locate
from macml.runner.data.source import Data, Request, fingerprint, statistics
from macml.runner.data.splits import Population, split
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

PARTS = ("train", "validation", "test")


def load(node: dict[str, Any], request: Request) -> Data:
    """Call the user's data function, and turn the arrays or streams that it returns into batches."""
    ours = {field.name for field in dataclasses.fields(CustomData)}
    config = CustomData(**{key: value for key, value in node.items() if key in ours})
    call = {key: value for key, value in node.items() if key not in ours or key == "_target_"}

    def produce() -> Any:
        """Call the user's data function with its config keys, and return its result."""
        return instantiate(call, "data", offers={"batch_size": request.batch_size, "seed": request.seed})

    result = produce()
    if isinstance(result, dict):
        for name in result:
            if name not in PARTS or "train" not in result:
                near = suggestion(str(name), PARTS)
                raise BadInput(
                    f"{config._target_} returned the key {name}, in a dict that needs train.{near}"
                )
        parts = {name: result[name] for name in PARTS if result.get(name) is not None}
    elif isinstance(result, tuple) and len(result) == 2 and all(_is_part(part) for part in result):
        parts = dict(zip(PARTS, result, strict=False))  # As keras.datasets does.
    elif hasattr(result, "__next__"):
        parts = {"train": produce}  # So that each epoch can start the generator again.
    else:
        parts = {"train": result}
    for name, part in parts.items():
        if not (is_stream(part) or (isinstance(part, tuple) and 1 <= len(part) <= 3)):
            raise BadInput(
                f"{config._target_} gave {type(part).__name__} as the {name} data. Return (x, y), a tf.data.Dataset, "
                "a PyDataset, a generator, or a dict of these under train, validation and test."
            )
    if any(map(is_stream, parts.values())):
        return _from_streams(parts, config, request)
    return _from_arrays({name: as_columns(*part) for name, part in parts.items()}, config, request)


def _is_part(item: Any) -> bool:
    """Return whether `item` is one whole part of the data: a stream, or an `(x, y)` tuple.

    Several inputs go in a dict or a list, so a tuple here cannot be those.
    """
    return is_stream(item) or isinstance(item, tuple)


def _targets_by_name(y: Any) -> dict[str, Any]:
    """Return targets as a dict: a tuple's are named y0, y1 and so on, and a single one y."""
    if isinstance(y, dict):
        return y
    return {f"y{index}": part for index, part in enumerate(y)} if isinstance(y, tuple) else {"y": y}


def _in_structure_of(y: Any, values: dict[str, Any]) -> Any:
    """Put named values back into the structure of `y`: a dict, a tuple or a single value."""
    if isinstance(y, dict):
        return values
    return tuple(values.values()) if isinstance(y, tuple) else values["y"]


def _describe(y: Any, targets: dict[str, tasks.Target]) -> tuple[Description, Any]:
    """Return the description of the targets for `inputs.json`, and the number of outputs that each needs."""
    if not targets:
        return {"kind": "arrays", "task": "unsupervised"}, None
    if not isinstance(y, dict | tuple):
        return {"kind": "arrays", **targets["y"].description}, targets["y"].size
    heads: list[Head] = [
        {"name": name, "size": target.size, **target.description} for name, target in targets.items()
    ]
    sizes = _in_structure_of(y, {name: target.size for name, target in targets.items()})
    num_outputs = sizes if isinstance(y, dict) else list(sizes)
    return {"kind": "arrays", "task": "several", "heads": heads}, num_outputs


def _from_arrays(parts: dict[str, tuple[Any, ...]], config: CustomData, request: Request) -> Data:
    """Encode the targets of the user's arrays, hold out any missing part, and batch them."""
    if config.steps or config.validation_steps:
        tell(
            "data.steps and data.validation_steps are not used, since they limit streams and this data is arrays."
        )
    lengths = {name: len(tf.nest.flatten(columns)[0]) for name, columns in parts.items()}
    x = parts["train"][0]
    y = parts["train"][1] if len(parts["train"]) > 1 else None
    targets = {}
    if y is not None:
        if any(len(columns) < 2 for columns in parts.values()):
            raise BadInput(f"{config._target_} must give targets for every part of the data.")
        for head in _targets_by_name(y):
            joined = np.concatenate([_targets_by_name(columns[1])[head][:] for columns in parts.values()])
            targets[head] = tasks.encode_target(joined, config.task, [head], config.classes)
        first = 0
        for name, columns in parts.items():
            own = {head: target.values[first : first + lengths[name]] for head, target in targets.items()}
            parts[name] = (columns[0], _in_structure_of(y, own), *columns[2:])
            first = first + lengths[name]
    single = targets["y"] if targets and not isinstance(y, dict | tuple) else None
    labels = single.labels[: lengths["train"]] if single and single.labels is not None else None
    given = {name: (columns, np.arange(lengths[name])) for name, columns in parts.items() if name != "train"}
    rows = split(Population(lengths["train"], labels), config, given)
    description, num_outputs = _describe(y, targets)
    numeric = hasattr(x, "dtype") and x.dtype.kind in "iuf"
    return Data(
        config._target_,
        *batches_of_parts(parts["train"], rows, request, given),
        fingerprint=fingerprint(
            *(part for part in tf.nest.flatten(parts) if hasattr(part.dtype, "itemsize"))
        ),
        description=description,
        num_outputs=num_outputs,
        train_targets=single.values[rows.train] if single else None,
        facts={"statistics": statistics(x, rows.train)} if numeric else {},
    )


def _from_streams(parts: dict[str, Any], config: CustomData, request: Request) -> Data:
    """Wrap the user's datasets or generators as batches, with their targets encoded for the loss."""
    if config.validation or config.test or config.limit or config.folds:
        raise BadInput(
            f"A stream cannot be split or limited from outside. Have {config._target_} return a dict of train, "
            "validation and test, and leave data.validation, data.test, data.folds and data.limit unset."
        )
    batches: dict[str, Batches] = {}
    for name, part in parts.items():
        batches[name] = as_batches(
            *(part if isinstance(part, tuple) else (part,)),
            batch_size=request.batch_size,
            shuffle=name == "train",
            seed=request.seed,
            steps=config.steps if name == "train" else config.validation_steps,
        )
    takes_batch_size = "batch_size" in inspect.signature(locate(config._target_, "data._target_")).parameters
    if is_stream(parts["train"]) and not takes_batch_size and request.batch_size != Train.batch_size:
        tell(
            f"train.batch_size is not used, since {config._target_} makes the batches and takes no batch_size."
        )
    spec = batches["train"].dataset(0).element_spec
    if any(part.shape.rank == 0 for part in tf.nest.flatten(spec)):
        raise BadInput(f"The dataset of {config._target_} yields single examples. Add .batch(batch_size).")
    y = spec[1] if len(spec) > 1 else None
    targets = {}
    if y is not None:
        seen = [_targets_by_name(batch[1]) for batch in batches["train"].sample(8)]
        for head, each in _targets_by_name(y).items():
            targets[head] = _stream_target(head, each, [values[head] for values in seen], config)

        def encode(batch: Batch) -> Batch:
            """Encode each of a batch's targets as class numbers or float values."""
            values = {
                head: _encoded(value, targets[head]) for head, value in _targets_by_name(batch[1]).items()
            }
            return (batch[0], _in_structure_of(y, values), *batch[2:])

        batches = {name: each.mapped(encode) for name, each in batches.items()}
    description, num_outputs = _describe(y, targets)
    # A stream may shuffle or augment itself, so only its outline is the same in every process.
    outline = hashlib.sha256(f"{spec}{batches['train'].steps}".encode()).hexdigest()[:16]
    train = batches["train"]
    validation = batches.get("validation")
    test = batches.get("test")
    return Data(config._target_, train, validation, test, outline, description, num_outputs)


def _stream_target(
    head: str, spec: tf.TensorSpec, seen: list[np.ndarray], config: CustomData
) -> tasks.Target:
    """Decide whether one output of a stream holds values or classes, and describe it.

    The first batches cannot show every class, so their number is never taken from them.
    """
    width = spec.shape[-1] if spec.shape.rank > 1 else 1
    one_hot = all(map(tasks.is_one_hot, seen))
    whole = spec.dtype.is_integer or spec.dtype.is_bool or (config.classes and width == 1)
    if config.task == "regression" or (config.task == "auto" and not (whole or one_hot)):
        if config.task == "auto":
            tell(
                f"Treating {head} as values: a regression. Set data.task and data.classes if it holds classes."
            )
        names = tasks.value_names([head], spec.shape[1:] if spec.shape.rank > 1 else [1])
        return tasks.Target(seen[0], width, {"task": "regression", "targets": names})
    classes = config.classes or ([str(number) for number in range(width)] if one_hot else None)
    if classes is None:
        raise BadInput(
            "The classes of a stream cannot be counted ahead. Name them in the order of their numbers, as in "
            "'data.classes=[cat,dog]', or set data.task=regression."
        )
    if spec.dtype.is_floating and spec.shape.rank == 2 and width != 1 and not one_hot:
        raise BadInput(
            f"{head} holds soft or multiple labels. Set data.task=regression, and name a loss with loss=custom."
        )
    return tasks.Target(seen[0], len(classes), {"task": "classification", "classes": classes})


def _encoded(y: tf.Tensor, target: tasks.Target) -> tf.Tensor:
    """Return a batch of targets as float32 values, or as int32 class numbers."""
    if target.description["task"] == "regression":
        return tf.cast(y[:, None] if y.shape.rank == 1 else y, tf.float32)
    if tasks.is_one_hot(target.values):
        return tf.argmax(y, axis=1, output_type=tf.int32)
    return tf.cast(y[..., 0] if y.shape.rank > 1 and y.shape[-1] == 1 else y, tf.int32)
