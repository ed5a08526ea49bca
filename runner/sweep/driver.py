"""Stands between Hydra's sweeper and its launcher, so that a trial that has ended is never run twice."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from macml.runner.errors import BadInput
from macml.runner.jobs.config_checks import swept_folds
from macml.runner.jobs.overrides import with_overrides
from macml.runner.records.job import SETTINGS
from macml.runner.records.ranking import Ranking, Sweep
from macml.runner.records.run_folder import store_job, stored_job
from macml.runner.records.sweep_folder import stop_marker
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.sweep.follower import Follower
from macml.runner.sweep.grid import Grid, check_size, group_of
from macml.runner.sweep.launching import engine_for
from macml.runner.sweep.same_data import check_unchanged
from macml.runner.tracking.mlflow.sweep import SweepTracker
from macml.runner.tracking.terminal.sweep_progress import SweepTerminal

_BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


class _Halted(Exception):
    """Leaves the sweeper's loop."""


class Driver:
    def __init__(
        self,
        hydra: Hydra,
        config: DictConfig,
        sweep: Sweep,
        folder: Path,
        terminal: SweepTerminal,
        tracker: SweepTracker,
    ) -> None:
        self._config, self._sweep, self._folder = config, sweep, folder
        self._terminal, self._tracker = terminal, tracker
        self._context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
        self._arguments = [item for item in sweep.overrides if group_of(item) != "hydra"]
        self._search = config.hydra.sweeper.get("n_trials")
        self._grid = Grid(hydra, sweep, folder, self._swept_keys(hydra), self._check_data)
        self._data_is_checked = False
        self._folds = swept_folds(config.data)
        self.interrupts = Interrupts()
        self.hopeless = False

    def _swept_keys(self, hydra: Hydra) -> list[str]:
        declared = [
            f"{key}={value}" for key, value in (self._config.hydra.sweeper.get("params") or {}).items()
        ]
        try:
            parsed = OverridesParser.create(hydra.config_loader).parse_overrides(
                [*declared, *self._arguments]
            )
        except HydraException as error:
            raise BadInput(f"hydra.sweeper.params cannot be read: {str(error).splitlines()[0]}") from None
        swept = {
            key: item for key, item in {o.key_or_group: o for o in parsed}.items() if item.is_sweep_override()
        }
        for key, item in swept.items():
            if key in ("data.folds", "data.splitter") or group_of(key) in ("sweep", "mlflow"):
                raise BadInput(f"{key} takes one value for the whole sweep.")
            if not (self._search or item.is_discrete_sweep()):
                raise BadInput(
                    f"{item.input_line} needs hydra/sweeper=optuna. A grid takes a list of values."
                )
        size = 1
        for item in () if self._search else swept.values():
            for count, _ in enumerate(item.sweep_string_iterator(), 1):
                check_size(size * count)
            size *= count
        return list(swept)

    def run(self, changed: Sequence[str]) -> None:
        """`changed` are the overrides of this command, whose settings also reach the unfinished trials."""
        self._settings = [
            item for item in changed if group_of(item) in SETTINGS and self._grid.is_setting(item)
        ]
        stop_marker(self._folder).unlink(missing_ok=True)
        with contextlib.ExitStack() as self._held, contextlib.suppress(_Halted):
            self._held.callback(stop_marker(self._folder).unlink, missing_ok=True)
            self._follower = Follower(self._sweep, self._folder, self._terminal, self.interrupts)
            self._held.callback(self._follower.close)
            self._engine = self._held.enter_context(
                engine_for(self._config, self._context, self._folder, self._follower, self.interrupts)
            )
            self._begun, self._tried, self._proposed = False, set[str](), 0
            if self._unfinished() or (self._search or 0) > len(
                {trial.digest for trial in self._sweep.trials}
            ):
                self._check_data()
            self._sweeper().sweep(self._arguments)  # type: ignore[attr-defined]
            ranking = Ranking(self._sweep, self._follower.known)
            if self._config.sweep.refit and ranking.best and not ranking.refit:
                self._grid.add_refit(ranking.best.trials[0][0])
                self._run_unfinished()

    def _check_data(self) -> None:
        """Once, before anything is stored. A resume that only ranks anew needs no data."""
        if not self._data_is_checked:
            self._data_is_checked = True
            check_unchanged(self._sweep, self._folder)

    def _sweeper(self) -> object:
        config = OmegaConf.merge(self._config)
        assert isinstance(config, DictConfig)
        config.hydra.launcher, config.hydra.sweep.dir = {"_target_": _BASIC_LAUNCHER}, self._folder
        node = config.hydra.sweeper
        if "max_batch_size" in node:
            node.max_batch_size = None  # So that the whole grid is checked before its first trial.
        if self._search:
            self._steer(node)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=self._context, task_function=lambda config: None, config=config
        )
        inner = getattr(sweeper, "sweeper", sweeper)
        vars(inner).update(launcher=self, validate_batch_is_legal=lambda batch: None)
        return sweeper

    def _steer(self, node: DictConfig) -> None:
        if node.get("storage"):
            raise BadInput(
                "Remove hydra.sweeper.storage: the sweep's folder holds the study. resume= continues it."
            )
        node.direction = "minimize" if Ranking(self._sweep, {}).minimise else "maximize"
        # With one seed, a resumed search proposes the same candidates again, and finds them done.
        if "seed" in node.get("sampler", {}) and node.sampler.seed is None:
            node.sampler.seed = self._config.seed

    def launch(self, candidates: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """What a sweeper asks of a launcher. A failed candidate gets the worst score, since NaN breaks Optuna."""
        digests = self._grid.add(candidates, self._config.sweep.repeats, self._folds)
        self._proposed += len(candidates)
        self._run_unfinished()
        ranking = Ranking(self._sweep, self._follower.known)
        if self._search and ranking.objective_is_unknown:
            raise _Halted
        worst = math.inf if ranking.minimise else -math.inf
        found = (ranking.by_digest[digest] for digest in digests)
        return [
            JobReturn(status=JobStatus.COMPLETED, _return_value=one.mean if one.is_scored else worst)
            for one in found
        ]

    def _unfinished(self) -> list[str]:
        sweep, known = self._sweep, self._follower.known
        over = ("finished",) if self._config.sweep.rerun_failed else ("finished", "failed")
        return [
            trial.folder
            for trial in sweep.trials
            if trial.folder not in self._tried
            and not (trial.folder in known and known[trial.folder].status in over)
        ]

    def _run_unfinished(self) -> None:
        sweep, names = self._sweep, self._unfinished()
        each = self._config.sweep.repeats * (self._folds or 1)
        expected = max(len(sweep.trials), (self._search or 0) * each)
        if not self._begun:
            self._begun = True
            self._held.enter_context(self.interrupts)
            self._terminal.announce(sweep, expected, len(sweep.trials) - len(names))
            self._tracker.start()
        for name in names if self._settings else ():
            store_job(self._folder / name, with_overrides(stored_job(self._folder / name), self._settings))
        self._tried.update(names)
        self._follower.follow(names, expected)
        self._engine.more_to_come = self._proposed < (self._search or 0)
        if names:
            self._engine.run(names)
        self._follower.look(most=None)
        self.hopeless = self._follower.hopeless
        if self.hopeless or self.interrupts.signal is not None:
            raise _Halted
