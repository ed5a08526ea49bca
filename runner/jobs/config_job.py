"""From a composed config to a job, and to a folder of its own."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from macml.runner.errors import BadInput
from macml.runner.jobs import config_checks, user_code
from macml.runner.records.job import Job, Settings


def job_from_config(config: DictConfig, choices: dict[str, Any]) -> Job:
    """`choices` is Hydra's record of the option taken in each group."""
    arguments = config_checks.resolved(config)
    for key, target in user_code.targets(arguments):
        user_code.source_file(key, target)
    model, data = arguments["model"], arguments["data"]
    for group in ("model", "data", "optimizer"):
        if not arguments[group].get("_target_"):
            raise BadInput(f"This config needs {group}._target_=... as well.")
    shipped = model["_target_"].startswith("macml.")
    model_name = _label(model, choices.get("model")) if shipped else model["_target_"]
    data_name = (
        _label(data, choices.get("data")) if data["_target_"].startswith("macml.") else data["_target_"]
    )

    family = family_of(arguments)
    traits = {
        "family": family,
        "model": f"{family}:{_digest(json.dumps(model, default=str).encode())}",
        "optimizer": arguments["optimizer"]["_target_"].rpartition(".")[2],
        "data": f"{data_name}:{_digest(json.dumps(data, default=str).encode())}",
        "batch_size": str(arguments["train"]["batch_size"]),
    }
    return Job(
        entry="train",
        arguments=json.loads(json.dumps(arguments)),  # The same values now as when it is resumed.
        name=f"{model_name} on {data_name}",
        settings=Settings.from_config(arguments),
        traits=traits,
    )


def family_of(config: dict[str, Any]) -> str:
    """The model's code, whatever its sizes."""
    model = config["model"]
    if source := user_code.source_file("model._target_", model["_target_"]):
        return f"{model['_target_']}@{_digest(source.read_bytes())}"
    shipped = model["_target_"].startswith("macml.")
    return model["_target_"] + "".join(
        f":{model[k]}" for k in ("name", "cell", "path") if shipped and k in model
    )


def _label(node: dict[str, Any], choice: str | None) -> str:
    path = node.get("path") or node.get("root")
    return str(node.get("name") or (Path(path).name if path else choice))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
