"""From a sweeper's overrides to checked trials, each stored as a job in its own folder."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from macml.configs.spelling import suggestion
from macml.runner.errors import BadInput
from macml.runner.jobs.composition import compose
from macml.runner.jobs.config_checks import swept_folds
from macml.runner.jobs.config_job import job_from_config
from macml.runner.records import file_names
from macml.runner.records.job import SETTINGS, SWEEP_TAG, Job
from macml.runner.records.new_folders import check_unused
from macml.runner.records.ranking import Sweep, Trial, label
from macml.runner.records.run_folder import holds_a_run, store_job, stored_job
from macml.runner.records.sweep_folder import store_sweep
from macml.runner.sweep import same_data

MOST_TRIALS = 10_000
_REFIT_VALIDATION = 0.1
_STOCK_METRICS = [f"{split}{name}" for split in ("val_", "", "test_") for name in ("loss", "accuracy", "mae")]

Repeat = tuple[int | None, int | None, dict[str, Any]]
"""The fold, the seed and the job's arguments of one of a candidate's trials."""


def key_of(override: str) -> str:
    """Return an override's key, without a leading `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def group_of(override: str) -> str:
    """Return the first part of an override's key."""
    return key_of(override).replace("/", ".").partition(".")[0]


@dataclass(frozen=True)
class _Planned:
    """A trial that has been checked, and is not stored yet."""

    trial: Trial
    job: Job
    overrides: list[str]


class Grid:
    """Turns a sweeper's candidates into checked and stored trials."""

    def __init__(
        self,
        hydra: Hydra,
        sweep: Sweep,
        folder: Path,
        swept: Collection[str],
        before_adding: Callable[[], None],
    ) -> None:
        """`swept` are the keys that take several values. Of the settings, only those make a new candidate."""
        self._hydra = hydra
        self._sweep = sweep
        self._folder = folder
        self._swept = swept
        self._before_adding = before_adding

    def for_the_sweeper(self, overrides: list[str]) -> list[str]:
        """Return the overrides as Hydra's sweeper must be given them."""
        return overrides

    def add(self, candidates: Sequence[Sequence[str]], repeats: int, folds: int | None) -> list[str]:
        """Check every candidate, and only then store the trials that are new. Returns their digests."""
        known = {_identity(trial.overrides): trial.digest for trial in self._sweep.trials}
        counts = dict.fromkeys(known.values(), 0)
        for trial in self._sweep.trials:
            counts[trial.digest] += not trial.refit
        digests = []
        planned = list[_Planned]()
        for overrides in candidates:
            digest = known.get(_identity(self._own_overrides(overrides)))
            if digest is None or counts[digest] < repeats * (folds or 1):
                digest = self._plan(list(overrides), digest, planned)
            digests.append(digest)
        self._store(planned)
        return digests

    def add_refit(self, winner: Trial) -> None:
        """Store a trial that trains the winner on all but the test data, on which it alone is scored."""
        job = stored_job(self._folder / winner.folder)
        config = copy.deepcopy(job.arguments)
        watched = [str((node or {}).get("monitor", "")) for node in config["callbacks"].values()]
        validates = config["train"]["keep"] == "best" or any(name.startswith("val_") for name in watched)
        data = config["data"]
        # Such a source may bring its own validation part, and then refuses a share.
        may_have_its_own = not data["_target_"].startswith("macml.") or any(
            kind in data["_target_"] for kind in (".arrays.", ".images.")
        )
        if data.get("folds") or not (validates and may_have_its_own and data.get("validation") is None):
            share = min(data.get("validation") or _REFIT_VALIDATION, _REFIT_VALIDATION) if validates else 0.0
            data |= {"folds": None, "fold": None, "validation": share}
        config["train"]["score_test"] = True
        trial = Trial(f"refit-{winner.digest[:6]}", winner.overrides, winner.digest, refit=True)
        self._store([_Planned(trial, replace(job, arguments=config), [])])

    def _own_overrides(self, overrides: Sequence[str]) -> dict[str, str]:
        """Return, by key, the overrides that make a candidate what it is."""
        return {key_of(item): item.partition("=")[2] for item in overrides if not self.is_setting(item)}

    def is_setting(self, override: str) -> bool:
        """Return whether an override says how to run the trials, and not what they are."""
        return group_of(override) in (*SETTINGS, "hydra", "sweep") and key_of(override) not in self._swept

    def _plan(self, overrides: list[str], digest: str | None, planned: list[_Planned]) -> str:
        """Check a candidate, append its missing trials to `planned`, and return its digest."""
        try:
            config, job = self._candidate(overrides)
        except BadInput as error:
            swept = " ".join(
                item for item in overrides if key_of(item) in self._swept and not self._sweep.script
            )
            raise BadInput(f"In the trial {swept}: {error}" if swept else str(error)) from None
        digest = digest or _digest(self._what_it_is(job.arguments))
        trials = [*self._sweep.trials, *(new.trial for new in planned)]
        siblings = [trial for trial in trials if trial.digest == digest and not trial.refit]
        present = {
            (trial.fold, job.arguments["seed"] if trial.seed is None else trial.seed) for trial in siblings
        }
        varied = siblings[0].overrides if siblings else self._own_overrides(overrides)
        number = len(trials)
        for fold, seed, arguments in self._repeats(job.arguments):
            if (fold, arguments["seed"]) not in present:
                trial = Trial(_subfolder(config, number), varied, digest, fold, seed)
                planned.append(_Planned(trial, replace(job, arguments=arguments), overrides))
                number += 1
        check_size(number)
        self._sweep.name = self._sweep.name or job.name
        return digest

    def _candidate(self, overrides: list[str]) -> tuple[DictConfig, Job]:
        """Compose and check one candidate, and return its config and its job. Raises BadInput."""
        own = [item for item in self._sweep.overrides if group_of(item) == "hydra"]
        name = self._sweep.flags["config_name"] or "config"
        config = compose(self._hydra, name, [*own, *overrides], RunMode.MULTIRUN)
        job = job_from_config(config, config.hydra.runtime.choices)
        _check_objective(job.arguments)
        return config, job

    def _repeats(self, arguments: dict[str, Any]) -> list[Repeat]:
        """Return the fold, the seed and the arguments of each trial of a candidate."""
        return _folds_and_seeds(arguments)

    def _what_it_is(self, arguments: dict[str, Any]) -> Any:
        """Return the part of a job's arguments in which two candidates must agree to be one."""
        return {key: value for key, value in arguments.items() if key not in ("sweep", "mlflow")}

    def notices(self) -> list[str]:
        """Return the sentences to show before the first trial."""
        return []

    def check_unchanged(self) -> None:
        """Raise BadInput if new trials could not be ranked with the earlier ones."""
        same_data.check_unchanged(self._sweep, self._folder)

    def disagreement(self) -> str | None:
        """Return a closing warning if the trials have not all seen the same data."""
        return same_data.disagreement(self._sweep, self._folder)

    def _store(self, planned: list[_Planned]) -> None:
        """Make the folders of the planned trials, and add them to `sweep.json`. Raises BadInput."""
        sweep = self._sweep
        folders = [trial.folder for trial in (*sweep.trials, *(new.trial for new in planned))]
        if len(set(folders)) < len(folders):
            raise BadInput("hydra.sweep.subdir gives two trials one folder. Put ${hydra.job.num} in it.")
        for new in planned:
            if not holds_a_run(
                folder := self._folder / new.trial.folder
            ):  # A killed command may have made it.
                check_unused(folder, "hydra.sweep.subdir")
        if planned:
            self._before_adding()
        sweep.trials += [new.trial for new in planned]
        varied = sweep.varied
        try:
            for new in planned:
                self._store_trial(new, label(new.trial, varied))
            store_sweep(self._folder, sweep)
        except OSError as error:
            raise BadInput(f"Cannot write to {self._folder}: {error.strerror}. Make room first.") from None

    def _store_trial(self, new: _Planned, name: str) -> None:
        """Write one trial's job and its `.hydra/` into its folder."""
        folder = self._folder / new.trial.folder
        folder.mkdir(parents=True, exist_ok=True)
        settings = replace(new.job.settings, mlflow=replace(self._sweep.mlflow, run_name=name))
        store_job(folder, replace(new.job, settings=settings, tags={SWEEP_TAG: self._sweep.key}))
        (folder / file_names.HYDRA).mkdir(0o700, exist_ok=True)  # The config may hold secrets.
        for file, value in (("overrides.yaml", new.overrides), ("config.yaml", new.job.arguments)):
            (folder / file_names.HYDRA / file).write_text(
                yaml.safe_dump(value, sort_keys=False), encoding="utf-8"
            )


def check_size(trials: int) -> None:
    """Raise BadInput if a sweep would have too many trials."""
    if trials > MOST_TRIALS:
        raise BadInput(
            f"This sweep has {trials:,} trials or more, past the limit of {MOST_TRIALS:,}. "
            "Take fewer values, or search with hydra/sweeper=optuna."
        )


def _folds_and_seeds(config: dict[str, Any]) -> list[Repeat]:
    """Return the fold, the seed and the config of each trial that a candidate's config asks for."""
    count = config["sweep"]["repeats"]
    first = config["seed"]
    data = config["data"]
    folds = swept_folds(data)
    check_size(count * (folds or 1))
    # A test score that is seen for every candidate is a second validation score.
    blind = {"score_test": False} if folds or config["sweep"]["refit"] else {}
    return [
        (
            fold,
            seed if count > 1 else None,
            config | {"seed": seed, "train": config["train"] | blind} | _with_fold(data, fold),
        )
        for seed in range(first, first + count)
        for fold in (range(folds) if folds else [None])
    ]


def _with_fold(data: dict[str, Any], fold: int | None) -> dict[str, Any]:
    """Return the part of a config that picks this fold of the data, which is empty if there are no folds."""
    return {} if fold is None else {"data": data | {"fold": fold}}


def _check_objective(config: dict[str, Any]) -> None:
    """Raise BadInput for a `sweep.objective` that a shipped model will not log. Other models' are not known yet."""
    objective = config["sweep"]["objective"]
    stock = config["model"]["_target_"].startswith("macml.") and config["train"]["metrics"] is None
    if objective and stock and not config["callbacks"] and objective not in _STOCK_METRICS:
        raise BadInput(f"sweep.objective cannot be {objective}.{suggestion(objective, _STOCK_METRICS)}")


def _subfolder(config: DictConfig, number: int) -> str:
    """Return the name of the folder for the trial with this number. Raises BadInput."""
    with open_dict(config):
        config.hydra.job.num = config.hydra.job.id = number
    name = str(config.hydra.sweep.subdir)
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
        raise BadInput(f"hydra.sweep.subdir must name a folder inside the sweep's, not '{name}'.")
    return name


def _identity(overrides: dict[str, str]) -> str:
    """Return a text that is the same for the same overrides in any order."""
    return json.dumps(overrides, sort_keys=True)


def _digest(value: Any) -> str:
    """Return a short digest of plain values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
