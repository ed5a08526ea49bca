"""What can be known to be wrong with a config before TensorFlow loads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from macml.configs import schema
from macml.configs.data_types import CustomData
from macml.configs.limits import Exists, OneOf, Range
from macml.configs.spelling import suggestion
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import wrong_type
from macml.runner.policy.remedies import HOW_TO_GET_MLX, parse_remedies


def resolved(config: DictConfig) -> dict[str, Any]:
    """Check a config, and return it as plain values with absolute paths and without Hydra's own node."""
    # No job holds `notify`, so that no stored run can.
    config = OmegaConf.masked_copy(config, [str(key) for key in config if key not in ("hydra", "notify")])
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
    for key, limit in schema.limits().items():
        value = _shipped_value(plain, key)
        if isinstance(limit, Exists) and value not in (None, *limit.words):
            group, name = key.split(".")
            plain[group][name] = str(existing_path(key, value))
    return plain


def _check_keys(config: DictConfig) -> None:
    """Raise BadInput for a key that nothing reads, since Hydra's `+` adds any key at all."""
    nodes = {"": (config, schema.Config)}
    for field in dataclasses.fields(schema.Config):
        if field.name == "notify":
            continue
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
    """Check and complete our keys in the node of a user's own source, which Hydra leaves open to any key."""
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
    """Return whether a config node names one of macml's own functions, or none."""
    return (node.get("_target_") or "macml.").startswith("macml.")


def _shipped_value(config: dict[str, Any], key: str) -> Any:
    """Return a key's value if its meaning is ours. A user's own function may mean anything by `depth`."""
    group, _, name = key.rpartition(".")
    node = config.get(group, {}) if group else config
    common = group == "optimizer" or (group == "data" and hasattr(CustomData, name))
    return node.get(name) if common or _is_shipped(node) else None


def check_values(config: dict[str, Any]) -> None:
    """Raise BadInput if a value lies outside its limits, or does not go with another."""
    for key, limit in schema.limits().items():
        value = _shipped_value(config, key)
        for item in value if isinstance(value, list) else [] if value is None else [value]:
            if isinstance(limit, OneOf) and item not in limit.choices:
                raise BadInput(f"{key} cannot be {item}.{suggestion(str(item), map(str, limit.choices))}")
            if isinstance(limit, Range) and not (isinstance(item, int | float) and limit.holds(item)):
                raise BadInput(f"{key} must be {limit.wording}, not {item}.")
    data = config.get("data", {})
    if (data.get("validation") or 0) + (data.get("test") or 0) >= 1:
        raise BadInput("data.validation and data.test leave nothing to train on. Keep their sum below 1.")
    fold = data.get("fold")
    folds = data.get("folds")
    if fold is not None and not 0 <= fold < (folds or 0):
        raise BadInput(f"data.fold={fold} needs data.folds above it: the folds are numbered from 0.")
    weights = config.get("train", {}).get("class_weight")
    if not (weights is None or weights == "balanced" or isinstance(weights, dict)):
        raise BadInput(
            f"train.class_weight must be balanced or a map such as {{cat:1,dog:3}}, not {weights}."
        )
    if "mlx" in parse_remedies(config["fallback"]["start_with"] or []) and not machine.has_mlx():
        raise BadInput(f"fallback.start_with: mlx needs an extra. {HOW_TO_GET_MLX}")


def swept_folds(data: Mapping[Any, Any]) -> int | None:
    """Return how many folds a sweep must run, if `data.folds` is set and `data.fold` picks none."""
    return data.get("folds") if data.get("fold") is None else None


def existing_path(key: str, value: str) -> Path:
    """Return a key's value as an absolute path, or raise BadInput with a suggestion if nothing lies there."""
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
