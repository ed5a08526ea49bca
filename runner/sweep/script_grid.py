"""The grid of `macml-run --sweep`. Hydra's sweepers see each swept name as the key `script.NAME`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from macml.callbacks import events as e
from macml.runner.errors import BadInput
from macml.runner.jobs.code_job import checked_keep
from macml.runner.jobs.overrides import with_overrides
from macml.runner.jobs.script_flags import ScriptFlag, find_flags, with_flags
from macml.runner.jobs.swept_script import SweptScript, parse_script
from macml.runner.policy.constants import Constants
from macml.runner.records.job import SETTINGS, Job
from macml.runner.records.metric_names import is_known
from macml.runner.records.ranking import Ranking, Sweep
from macml.runner.records.run_folder import read_events
from macml.runner.records.stored_source import is_notebook
from macml.runner.sweep import typed_values
from macml.runner.sweep.grid import Grid, Repeat, check_size, group_of, key_of
from macml.runner.sweep.script_version import ScriptVersion

GROUP = "script"
_HYDRA_KEYS = ("hydra/launcher", "hydra/sweeper", "hydra.launcher.", "hydra.sweeper.")
_OWN_METRICS = ("loss", "accuracy", "mae", "mse")


def is_for_the_sweep(override: str) -> bool:
    """Return whether an override is one that `--set` takes in a script's sweep."""
    key = key_of(override)
    is_hydras = key.startswith(_HYDRA_KEYS) and not key.startswith("hydra.sweeper.params")
    return is_hydras or key == "train.keep" or group_of(override) in (*SETTINGS, "sweep", "seed")


def chosen_keep(sweep: Sweep) -> str | None:
    """Return the `train.keep` that a script's sweep was given, or None if the script's own choice holds."""
    values = [item.partition("=")[2] for item in sweep.overrides if key_of(item) == "train.keep"]
    return checked_keep(values[-1]) if values else None


def without_names(overrides: Iterable[str]) -> list[str]:
    """Return the overrides that Hydra can compose, which leaves out the script's own names."""
    return [item for item in overrides if group_of(item) != GROUP]


class ScriptGrid(Grid):
    """Turns the values of a script's swept names into stored trials."""

    def __init__(
        self,
        hydra: Hydra,
        sweep: Sweep,
        folder: Path,
        swept: Collection[str],
        before_adding: Callable[[], None],
        config: DictConfig,
    ) -> None:
        """Read the sweep's version of the script, and raise BadInput for a name or a setting that cannot apply."""
        super().__init__(hydra, sweep, folder, swept, before_adding)
        assert sweep.script is not None
        names = [
            key_of(item).removeprefix(f"{GROUP}.") for item in sweep.overrides if group_of(item) == GROUP
        ]
        version = ScriptVersion(sweep, folder, allows_changes=config.checkpoint.allow_changed_model)
        self._version = version
        command = sweep.script["command"]
        self._flags = _flags_among(names, version, command)
        others = [name for name in names if name not in self._flags]
        self._script = SweptScript(version.path, version.code, command, sweep.script["is_module"], others)
        self._config = config
        # A sweep that an earlier release began knows its trials by Hydra's spelling of their values.
        self._text_names = (
            [name for name in names if self._is_argument(name) or self._script.takes_text(name)]
            if sweep.script.get("keeps_spelling")
            else []
        )
        self._refuse_what_cannot_apply()

    def _refuse_what_cannot_apply(self) -> None:
        """Raise BadInput for a setting that cannot work with this script."""
        asked = self._config.sweep
        script = self._script
        if self._config.debug:
            raise BadInput(
                "debug=true runs the script in this process, which can hold only one trial. Remove it."
            )
        if asked.refit:
            raise BadInput("sweep.refit cannot apply, since a script splits its own data. Remove it.")
        if asked.prune and script.makes_several_fit_calls:
            raise BadInput(f"sweep.prune needs one fit call, and {script.name} makes several. Remove it.")
        if asked.prune and self._objective_is_a_variable and asked.objective not in _OWN_METRICS:
            raise BadInput(
                f"sweep.prune compares trials after an epoch, but {asked.objective} is known only at their end. "
                "Choose a metric of the fit call as sweep.objective, or remove sweep.prune."
            )

    @property
    def _objective_is_a_variable(self) -> bool:
        """Whether `sweep.objective` names one of the script's top-level variables."""
        objective = self._config.sweep.objective or ""
        return self._script.has_variable(objective) and not objective.startswith("val_")

    def notices(self) -> list[str]:
        """Return the sentences to show before the first trial."""
        asked = self._config.sweep
        found = []
        if asked.repeats > 1 and self._script.sets_its_own_seed:
            found.append(
                f"{self._script.name} sets its own seed, so its repeats may all be alike. Sweep that seed."
            )
        if asked.objective and asked.direction == "auto" and not is_known(asked.objective):
            found.append(
                f"A higher {asked.objective} counts as better, unless its Keras metric says otherwise. "
                "If lower is better, use --set sweep.direction=min."
            )
        if edited := self._version.edit_notice():
            found.append(edited)
        return found

    def check_unchanged(self) -> None:
        """Store the version of the script that the trials run, or raise BadInput if none can be ranked with them."""
        self._version.store()

    def disagreement(self) -> str | None:
        """Return a closing line if the script has been edited meanwhile, since the best values are the old code's."""
        return self._version.edit_notice()

    def why_not_to_prune(self, ranking: Ranking) -> str | None:
        """Say why the trials so far show that this script cannot be pruned, or return None."""
        for name in ranking.summaries:
            fits = [event for event in read_events(self._folder / name) if isinstance(event, e.FitStarted)]
            if any(fit.fit or not fit.resumable for fit in fits) or (
                ranking.summaries[name].status == "finished" and not fits
            ):
                return f"{self._script.name} does not train in one fit call"
        halted = [summary for summary in ranking.summaries.values() if summary.status == "paused"]
        objective = self._sweep.objective or ranking.objective
        if any(objective not in summary.metrics for summary in halted):
            return f"{objective} is not known after each epoch"
        return None

    def for_the_sweeper(self, overrides: list[str]) -> list[str]:
        """Return the overrides with quotes around the values that the script must get as they were typed."""
        protected = []
        for item in overrides:
            key, _, values = item.partition("=")
            name = key.removeprefix(f"{GROUP}.")
            if group_of(item) == GROUP and name in self._text_names:
                values = typed_values.protected(values, is_argument=self._is_argument(name))
            protected.append(f"{key}={values}" if values else item)
        return protected

    def _is_argument(self, name: str) -> bool:
        """Return whether the script gets a swept name's value as one word of its command line."""
        return self._script.is_argument(name) or (name in self._flags and self._flags[name].style == "value")

    def _swept_values(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return each swept name of a candidate with its value, as the sweeper wrote it."""
        own = (item.partition("=") for item in overrides if group_of(item) == GROUP)
        return {key.removeprefix(f"{GROUP}."): value for key, _, value in own}

    def _spellings(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return those values of a candidate that `for_the_sweeper` protected, as they were typed."""
        values = self._swept_values(overrides).items()
        return {
            name: text
            for name, value in values
            if name in self._text_names and (text := typed_values.as_typed(value))
        }

    def _own_overrides(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return each swept name of a candidate with its value, as the results show it."""
        return self._swept_values(overrides) | self._spellings(overrides)

    def _candidate(self, overrides: list[str]) -> tuple[DictConfig, Job]:
        """Return the sweep's config, and the job that runs the script with this candidate's values."""
        parse = OverridesParser.create().parse_override
        values: dict[str, Any] = {
            name: parse(f"key={text}").value() for name, text in self._own_overrides(overrides).items()
        }
        spellings = self._spellings(overrides)
        job = self._script.job(values, self._config.seed, self._config.sweep.objective, spellings)
        given = values | spellings
        argv = with_flags(job.arguments["argv"], [(flag, given[name]) for name, flag in self._flags.items()])
        job = replace(job, arguments=job.arguments | {"argv": argv})
        if keep := chosen_keep(self._sweep):
            rule = {"keep": keep, "direction": self._config.sweep.direction}
            job = replace(job, arguments=job.arguments | rule)
        return self._config, with_overrides(job, [item for item in overrides if group_of(item) in SETTINGS])

    def _repeats(self, arguments: dict[str, Any]) -> list[Repeat]:
        """Return the seed and the arguments of each repeat of a candidate. A script has no folds of ours."""
        count = self._config.sweep.repeats
        first = arguments["seed"]
        check_size(count)
        return [
            (None, seed if count > 1 else None, arguments | {"seed": seed})
            for seed in range(first, first + count)
        ]

    def _what_it_is(self, arguments: dict[str, Any]) -> Any:
        """Return what tells candidates apart: their values and, where the script takes text, the spelling."""
        if self._text_names:
            return [arguments["swept"], arguments["argv"], arguments["constants"]]
        return arguments["swept"]


def _flags_among(names: list[str], version: ScriptVersion, command: list[str]) -> dict[str, ScriptFlag]:
    """Return the script's own options that swept names stand for. A placeholder or a literal constant comes first."""
    if is_notebook(version.path):
        return {}
    trees = parse_script(version.path, version.code)
    flags = find_flags([*version.module_trees(), *trees])
    literals = Constants(trees).literals
    return {
        name: flags[name]
        for name in names
        if name in flags and name not in literals and not any(f"{{{name}}}" in word for word in command[1:])
    }
