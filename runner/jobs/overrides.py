"""A job, stored or new, with the few changes that leave its maths alone."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from macml.configs import schema
from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import dotted_keys, tidy, wrong_type
from macml.runner.jobs.config_checks import check_values
from macml.runner.records.job import Job, Settings


def with_overrides(job: Job, overrides: list[str]) -> Job:
    """Return the job with changed settings and, for a config job, `train.epochs`. Raises BadInput."""
    shared = dataclasses.asdict(job.settings)
    allowed = [key for key in dotted_keys(shared) if not isinstance(shared.get(key), dict)]
    if job.kind.from_config:
        allowed.append("train.epochs")
    typed = OmegaConf.merge(OmegaConf.structured(schema.Config), shared)
    changed = set()
    for item in tidy(overrides):
        try:
            override = OverridesParser.create().parse_override(item)
        except HydraException:
            raise BadInput(f"{item} cannot be read. Write key=value.") from None
        key = override.key_or_group
        if key not in allowed:
            known = key in dotted_keys(job.arguments)
            raise BadInput(
                f"{key} cannot change here.{'' if known else suggestion(key, allowed, 0)} Only "
                f"{'train.epochs, ' * (job.kind.from_config)}device, debug, fallback.*, monitor.*, checkpoint.* "
                "and mlflow.* can."
            )
        if override.is_sweep_override() or override.is_delete():
            raise BadInput(f"{key} takes one value here.")
        try:
            OmegaConf.update(typed, key, override.value())
        except OmegaConfBaseException as error:
            raise BadInput(wrong_type(key, error)) from None
        changed.add(key)

    values = cast(dict[str, Any], OmegaConf.to_container(typed))
    check_values({key: values[key] for key in (*shared, "train")})
    arguments = copy.deepcopy(job.arguments)
    if job.kind.from_config:
        arguments.update({key: values[key] for key in shared})
        if "train.epochs" in changed:
            arguments["train"]["epochs"] = values["train"]["epochs"]
    return dataclasses.replace(job, arguments=arguments, settings=Settings.from_config(values))
