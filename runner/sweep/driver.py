"""Stands between Hydra's sweeper and its launcher, so that a trial that has ended is never run twice."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from macml.runner import launch
from macml.runner.errors import BadInput
from macml.runner.jobs.config_checks import swept_folds
from macml.runner.jobs.overrides import with_overrides
from macml.runner.policy import pruning
from macml.runner.records.job import SETTINGS
from macml.runner.records.ranking import HALTED, Ranking, Sweep
from macml.runner.records.run_folder import store_job, stored_job
from macml.runner.records.sweep_folder import stop_marker
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.sweep.curves import curves_of
from macml.runner.sweep.follower import Follower
from macml.runner.sweep.grid import Grid, check_size, group_of, key_of
from macml.runner.sweep.launching import launcher_for
from macml.runner.sweep.script_grid import GROUP, ScriptGrid
from macml.runner.tracking.mlflow.sweep import SweepTracker
from macml.runner.tracking.terminal.sweep_progress import SweepTerminal

_BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
_BATCH_TO_HALVE = pruning.REDUCTION_FACTOR**2


class _Halted(Exception):
    """Leaves the sweeper's loop."""


class Driver:
    """Runs one command of a sweep. Hydra's sweeper proposes candidates to it, as if it were the launcher."""

    def __init__(
        self,
        hydra: Hydra,
        config: DictConfig,
        sweep: Sweep,
        folder: Path,
        terminal: SweepTerminal,
        tracker: SweepTracker,
    ) -> None:
        self._config = config
        self._sweep = sweep
        self._folder = folder
        self._terminal = terminal
        self._tracker = tracker
        self._context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
        self._arguments = [item for item in sweep.overrides if group_of(item) != "hydra"]
        self._search = config.hydra.sweeper.get("n_trials")
        parts = hydra, sweep, folder, self._swept_keys(hydra), self._check_data
        self.grid = ScriptGrid(*parts, config) if sweep.script else Grid(*parts)
        self._data_is_checked = False
        self._folds = swept_folds(config.data)
        self.interrupts = Interrupts()
        self.hopeless = self.out_of_time = False
        if config.sweep.prune and str(config.sweep.objective).startswith("test_"):
            raise BadInput(
                f"sweep.prune compares trials after an epoch, but {config.sweep.objective} is known only at their "
                "end. Choose a val_ metric as sweep.objective, or set sweep.prune=false."
            )

    def _swept_keys(self, hydra: Hydra) -> list[str]:
        """Return the keys that take several values. Raises BadInput if one may not, or the grid is too large."""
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
            is_shared = self._sweep.script and group_of(key) != GROUP
            if is_shared or key in ("data.folds", "data.splitter") or group_of(key) in ("sweep", "mlflow"):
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
        """Run the sweep until it ends or is halted.

        The settings among the `changed` overrides reach unfinished trials too.
        """
        self._settings = [
            item for item in changed if group_of(item) in SETTINGS and self.grid.is_setting(item)
        ]
        stop_marker(self._folder).unlink(missing_ok=True)
        with contextlib.ExitStack() as self._held, contextlib.suppress(_Halted):
            self._held.callback(stop_marker(self._folder).unlink, missing_ok=True)
            self._follower = Follower(
                self._sweep, self._folder, self._terminal, self.interrupts, self._config.sweep.max_hours
            )
            self._held.callback(self._follower.close)
            self._launcher = self._held.enter_context(
                launcher_for(
                    self._sweep, self._config, self._context, self._folder, self._follower, self.interrupts
                )
            )
            self._begun = False
            self._tried = set[str]()
            self._proposed = 0
            is_searching = (self._search or 0) > len({trial.digest for trial in self._sweep.trials})
            if self._unfinished() or is_searching:
                self._check_data()
            if self._search and self._finishes_the_pruned(changed):
                # With their true scores, the search would propose other candidates than it did.
                self._proposed = self._search
                self._run_to_the_end(self._unfinished())
            else:
                self._sweeper().sweep(self.grid.for_the_sweeper(self._arguments))  # type: ignore[attr-defined]
            self._refit()

    def _finishes_the_pruned(self, changed: Sequence[str]) -> bool:
        """Return whether this command only asks for the pruned or paused trials to be finished."""
        asks_for_more = any(
            key_of(item) == "hydra.sweeper.n_trials" or not self.grid.is_setting(item) for item in changed
        )
        has_halted = any(summary.status in HALTED for summary in self._follower.known.values())
        return has_halted and not (self._config.sweep.prune or asks_for_more)

    def _refit(self) -> None:
        """Train the winner again on all the data, if `sweep.refit` asks for that."""
        ranking = self._ranking()
        if self._config.sweep.refit and ranking.best and not ranking.refit:
            self.grid.add_refit(ranking.best.trials[0][0])
        refits = {trial.folder for trial in self._sweep.trials if trial.refit}
        if names := [name for name in self._unfinished() if name in refits]:
            self._run_to_the_end(names)

    def _check_data(self) -> None:
        """Check once that new trials can be ranked with the earlier ones. A resume that only ranks anew never does."""
        if not self._data_is_checked:
            self._data_is_checked = True
            self.grid.check_unchanged()

    def _sweeper(self) -> object:
        """Build Hydra's sweeper, with this driver in place of its launcher."""
        config = OmegaConf.merge(self._config)
        assert isinstance(config, DictConfig)
        config.hydra.launcher = {"_target_": _BASIC_LAUNCHER}
        config.hydra.sweep.dir = self._folder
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
        """Set a search's direction, batch size and seed, so that it agrees with the ranking and can be resumed."""
        if node.get("storage"):
            raise BadInput(
                "Remove hydra.sweeper.storage: the sweep's folder holds the study. resume= continues it."
            )
        node.direction = "minimize" if Ranking(self._sweep, {}).minimise else "maximize"
        if self._config.sweep.prune and "n_jobs" in node:
            node.n_jobs = max(node.n_jobs, _BATCH_TO_HALVE)
        # With one seed, a resumed search proposes the same candidates again, and finds them done.
        if "seed" in node.get("sampler", {}) and node.sampler.seed is None:
            node.sampler.seed = self._config.seed

    def launch(self, candidates: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run a sweeper's candidates, and return their scores.

        A failed or pruned one gets the worst: NaN breaks Optuna.
        """
        digests = self.grid.add(candidates, self._config.sweep.repeats, self._folds)
        self._proposed += len(candidates)
        pruned: Collection[str] = ()
        if not self._config.sweep.prune:
            self._run_to_the_end(self._unfinished())
        else:
            # A search learns from each batch before it proposes the next, so it is halved batch by batch.
            pruned = self._halve(digests if self._search else [trial.digest for trial in self._sweep.trials])
        ranking = self._ranking()
        if self._search and ranking.objective_is_unknown:
            raise _Halted
        worst = math.inf if ranking.minimise else -math.inf
        found = (ranking.by_digest[digest] for digest in digests)
        scores = (
            one.mean if one.is_scored and one.trials[0][0].folder not in pruned else worst for one in found
        )
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=score) for score in scores]

    def _ranking(self) -> Ranking:
        """Return the ranking of the trials as they stand."""
        return Ranking(self._sweep, self._follower.known)

    def _unfinished(self) -> list[str]:
        """Return the folders of the trials that have yet to end, and that this command has not tried."""
        sweep = self._sweep
        known = self._follower.known
        over = ("finished",) if self._config.sweep.rerun_failed else ("finished", "failed")
        return [
            trial.folder
            for trial in sweep.trials
            if trial.folder not in self._tried
            and not (trial.folder in known and known[trial.folder].status in over)
        ]

    @property
    def _trials_each(self) -> int:
        """How many trials each candidate has, over its folds and repeats."""
        return self._config.sweep.repeats * (self._folds or 1)

    @property
    def _unproposed(self) -> int:
        """How many candidates a search has yet to propose."""
        return max(0, (self._search or 0) - self._proposed)

    @property
    def _expected(self) -> int:
        """How many trials there will be, with those that a search has yet to propose."""
        return max(len(self._sweep.trials), (self._search or 0) * self._trials_each)

    def _begin(self) -> None:
        """Announce the sweep and start listening for signals, before its first trial."""
        if not self._begun:
            self._begun = True
            self._held.enter_context(self.interrupts)
            done = len(self._sweep.trials) - len(self._unfinished())
            if self._config.sweep.prune:
                done += sum(summary.status == "pruned" for summary in self._follower.known.values())
            self._terminal.announce(self._sweep, self._expected, done, self._config.sweep.max_hours)
            for text in self.grid.notices():
                self._terminal.say_once(text)
            self._tracker.start()

    def _run_to_the_end(self, names: list[str]) -> None:
        """Run these trials without pruning."""
        self._begin()
        self._terminal.expect(self._expected, done=len(self._sweep.trials) - len(names))
        self._run(names, more_to_come=bool(self._unproposed))

    def _halve(self, digests: Sequence[str]) -> Collection[str]:
        """Run these candidates round by round. Returns the trials that were pruned."""
        self._begin()
        given = set[tuple[str, int | None]]()
        self._learn_the_epochs()
        while True:
            if isinstance(self.grid, ScriptGrid) and (reason := self.grid.why_not_to_prune(self._ranking())):
                self._terminal.say_once(f"Nothing is pruned, since {reason}.")
                self._config.sweep.prune = False
                self._tried -= {name for name, one in self._follower.known.items() if one.status in HALTED}
                self._run_to_the_end(self._unfinished())
                return ()
            candidates = curves_of(self._ranking(), digests, self._folder, set(self._unfinished()))
            turn = pruning.next_round(candidates)
            self._prune(turn.pruned)
            if not turn.trials:
                return turn.pruned
            if given & (asked := {(name, turn.until) for name in turn.trials}):
                raise _Halted  # The launcher left some undone, and without them no candidate can be judged.
            given |= asked
            epochs = max(curve.epochs for candidate in candidates for curve in candidate)
            batches = pruning.work_from(0, len(candidates), self._trials_each, epochs)
            later = turn.later + batches * (self._unproposed / len(candidates))
            self._terminal.expect_round(replace(turn, later=later), epochs)
            self._run(turn.trials, turn.until, more_to_come=bool(later.starts))

    def _learn_the_epochs(self) -> None:
        """Run one trial of a script for an epoch ahead of the others, to learn how many it plans."""
        for name in self._unfinished() if self._sweep.script else ():
            if any(summary.status in ("finished", *HALTED) for summary in self._follower.known.values()):
                return
            self._terminal.expect(1, done=0)
            self._run([name], 1, more_to_come=True)

    def _prune(self, pruned: Mapping[str, int]) -> None:
        """End the paused trials among these, each of which is given with the epoch at which it was cut."""
        known = self._follower.known
        over = ("finished", "failed", "pruned")
        names = [name for name in pruned if name in known and known[name].status not in over]
        self._terminal.pruned(Counter(pruned[name] for name in names))
        for name in names:
            if self.interrupts.signal is not None:
                raise _Halted
            with contextlib.suppress(BadInput, OSError):  # It stays paused, and the others go on.
                self._follower.take_pruned(name, launch.prune(self._folder / name))

    def _run(self, names: list[str], pause_at: int | None = None, *, more_to_come: bool) -> None:
        """Hand trials to the launcher, to run to their end or to `pause_at`, and halt if the sweep must stop."""
        for name in names if self._settings else ():
            store_job(self._folder / name, with_overrides(stored_job(self._folder / name), self._settings))
        self._tried.update(names)
        self._follower.follow(names)
        self._launcher.more_to_come = more_to_come
        if names:
            self._launcher.run(names, pause_at)
        self._follower.look(most=None)
        self.hopeless = self._follower.hopeless
        self.out_of_time = self._follower.out_of_time
        if self.hopeless or self.interrupts.signal is not None:
            raise _Halted
