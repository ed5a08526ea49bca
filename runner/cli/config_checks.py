"""What can be known to be wrong with a config before TensorFlow loads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from macml.configs import schema
from macml.configs.data_types import CustomData
from macml.configs.spelling import suggestion
from macml.runner.cli.composition import wrong_type
from macml.runner.errors import BadInput
from macml.runner.policy.plan import parse_remedies

CHOICES: dict[str, tuple[Any, ...]] = {
    "device": ("auto", "gpu", "cpu"),
    "train.keep": ("last", "best"),
    "train.precision": ("float32", "mixed_float16", "mixed_bfloat16"),
    "data.task": ("auto", "classification", "regression"),
    "data.split_by": ("time", "group"),
    "data.splitter": ("auto", "kfold", "stratified", "group", "time"),
    "sweep.direction": ("auto", "min", "max"),
    "data.decimal": (".", ","),
    "data.channels": (1, 3),
    "model.cell": ("lstm", "gru", "simple_rnn"),
}

# A rule, its wording, and the keys that it holds for. It holds for each item of a list.
RANGES: list[tuple[Callable[[float], bool], str, str]] = [
    (
        lambda value: value >= 1,
        "at least 1",
        "train.epochs train.batch_size train.steps_per_execution fallback.max_slowdown data.limit data.size "
        "data.window data.stride data.length data.steps data.validation_steps data.header_row "
        "data.max_categories data.vocabulary_size model.units model.layers model.filters model.width "
        "model.heads model.kernel_size model.dilations model.size sweep.repeats",
    ),
    (lambda value: value >= 2, "at least 2", "data.folds"),
    (
        lambda value: value > 0,
        "above 0",
        "monitor.hang_seconds monitor.memory_limit_mb optimizer.clipnorm optimizer.global_clipnorm "
        "optimizer.clipvalue schedule.factor",
    ),
    (
        lambda value: 0 <= value < math.inf,
        "0 or more",
        "optimizer.learning_rate optimizer.weight_decay model.weight_decay checkpoint.every_seconds "
        "fallback.max_restarts data.crop_padding data.horizon data.cache_limit_gb schedule.final",
    ),
    (
        lambda value: 0 <= value < 1,
        "at least 0 and below 1",
        "data.validation data.test model.dropout model.batch_norm_momentum optimizer.momentum "
        "optimizer.beta_1 optimizer.beta_2 schedule.warmup schedule.at loss.label_smoothing",
    ),
    (lambda value: 0 <= value < 2**32, "from 0 to 4294967295", "seed data.split_seed"),
    (lambda value: value >= 8 and value % 6 == 2, "6n + 2, such as 8, 20, 32 or 56", "model.depth"),
]

PATHS = "data.root data.path data.labels data.groups data.vocabulary model.path model.weights"


def resolved(config: DictConfig) -> dict[str, Any]:
    """The checked config as plain values, with absolute paths and without Hydra's own node."""
    config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        missing = sorted(OmegaConf.missing_keys(config))
        plain = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}.") from None
    if missing:
        raise BadInput(f"This config needs {' '.join(f'{key}=...' for key in missing)} as well.")
    _check_keys(config)
    _type_own_data(plain["data"])
    check_values(plain)
    for key in PATHS.split():
        value = _shipped_value(plain, key)
        if value is not None and (key, value) != ("model.weights", "imagenet"):
            group, name = key.split(".")
            plain[group][name] = str(existing_path(key, value))
    return plain


def _check_keys(config: DictConfig) -> None:
    """Hydra's `+` adds any key at all, and one that nothing reads would be ignored in silence."""
    nodes = {"": (config, schema.Config)}
    for field in dataclasses.fields(schema.Config):
        if field.name not in config:
            raise BadInput(f"{field.name} cannot be removed from the config.")
        node = config[field.name]
        if isinstance(node, DictConfig) and _is_shipped(node):
            nodes[f"{field.name}."] = (node, cast(Any, OmegaConf.get_type(node)))
    for prefix, (node, kind) in nodes.items():
        if dataclasses.is_dataclass(kind):
            valid = [prefix + field.name for field in dataclasses.fields(kind)]
            for key in (f"{prefix}{name!s}" for name in node):
                if key not in valid:
                    raise BadInput(f"{key} is not a setting.{suggestion(key, valid)}")


def _type_own_data(node: dict[str, Any]) -> None:
    """The node of a user's own source is open to further keys, so Hydra cannot check ours within it."""
    if _is_shipped(node):
        return
    ours = {field.name: node[field.name] for field in dataclasses.fields(CustomData) if field.name in node}
    try:
        node.update(
            cast(Any, OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(CustomData), ours)))
        )
    except OmegaConfBaseException as error:
        raise BadInput(wrong_type(f"data.{error.full_key or 'classes'}", error)) from None


def _is_shipped(node: Any) -> bool:
    return (node.get("_target_") or "macml.").startswith("macml.")


def _shipped_value(config: dict[str, Any], key: str) -> Any:
    """The value of a key whose meaning is ours. A user's own function may mean anything by `depth`."""
    group, _, name = key.rpartition(".")
    node = config.get(group, {}) if group else config
    common = group == "optimizer" or (group == "data" and hasattr(CustomData, name))
    return node.get(name) if common or _is_shipped(node) else None


def check_values(config: dict[str, Any]) -> None:
    for key, choices in CHOICES.items():
        value = _shipped_value(config, key)
        if value is not None and value not in choices:
            raise BadInput(f"{key} cannot be {value}.{suggestion(str(value), map(str, choices))}")
    for holds, wording, keys in RANGES:
        for key in keys.split():
            value = _shipped_value(config, key)
            for item in value if isinstance(value, list) else [value]:
                if item is not None and not (isinstance(item, int | float) and holds(item)):
                    raise BadInput(f"{key} must be {wording}, not {item}.")
    data = config.get("data", {})
    if (data.get("validation") or 0) + (data.get("test") or 0) >= 1:
        raise BadInput("data.validation and data.test leave nothing to train on. Keep their sum below 1.")
    fold, folds = data.get("fold"), data.get("folds")
    if fold is not None and not 0 <= fold < (folds or 0):
        raise BadInput(f"data.fold={fold} needs data.folds above it: the folds are numbered from 0.")
    weights = config.get("train", {}).get("class_weight")
    if not (weights is None or weights == "balanced" or isinstance(weights, dict)):
        raise BadInput(
            f"train.class_weight must be balanced or a map such as {{cat:1,dog:3}}, not {weights}."
        )
    parse_remedies(config["fallback"]["start_with"] or [])


def existing_path(key: str, value: str) -> Path:
    path = Path(value).expanduser().absolute()
    if path.exists():
        return path
    absent = next(part for part in [*reversed(path.parents), path] if not part.exists())
    try:
        near = suggestion(absent.name, [entry.name for entry in absent.parent.iterdir()], listed=0)
    except OSError:
        near = ""
    hint = near.replace("mean ", f"mean {str(absent.parent).rstrip('/')}/", 1)
    raise BadInput(f"{key} is {path}, which does not exist.{hint}")
