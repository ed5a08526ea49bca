"""The command that trains a sweep's best candidate again, with every setting that the sweep had."""

from __future__ import annotations

import shlex

from macml.runner.records.job import SETTINGS
from macml.runner.records.ranking import Ranking, Sweep
from macml.runner.sweep.grid import group_of, key_of

# These belong to one command, or name the sweep itself.
_NOT_REPEATED = ("checkpoint.allow_changed_model", "mlflow.run_name", "sweep.rerun_failed")


def best_again_command(ranking: Ranking) -> str | None:
    """Return the command that trains the best candidate again, or None if there is none yet."""
    if ranking.best is None:
        return None
    values = ranking.best.trials[0][0].overrides
    sweep = ranking.sweep
    return shlex.join(_for_a_config(sweep, values) if sweep.script is None else _for_a_script(sweep, values))


def _settings(sweep: Sweep, groups: tuple[str, ...]) -> list[str]:
    """Return the sweep's overrides in these groups."""
    return [
        item for item in sweep.overrides if group_of(item) in groups and key_of(item) not in _NOT_REPEATED
    ]


def _for_a_config(sweep: Sweep, values: dict[str, str]) -> list[str]:
    """Return the words of the `macml-train` command for one candidate."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sweep.flags.items() if value]
    prefixes = {key_of(item): item.partition("=")[0] for item in sweep.overrides}
    items = [f"{prefixes.get(key, key)}={value}" for key, value in values.items()]
    items += [item for item in _settings(sweep, SETTINGS) if key_of(item) not in values]
    return ["macml-train", *flags, *items, *(["hydra.mode=RUN"] if sweep.declared else [])]


def _for_a_script(sweep: Sweep, values: dict[str, str]) -> list[str]:
    """Return the words of the `macml-run` command for one candidate."""
    assert sweep.script is not None
    settings = _settings(sweep, (*SETTINGS, "seed", "train", "sweep"))
    flags = [word for item in settings for word in ("--set", item)]
    flags += [word for name, value in values.items() for word in ("--sweep", f"{name}={value}")]
    return ["macml-run", *flags, *(["-m"] if sweep.script["is_module"] else []), *sweep.script["command"]]
