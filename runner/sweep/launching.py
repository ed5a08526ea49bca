"""Where trials run: one after another here, or through the launcher that the config names."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from hydra.utils import instantiate
from omegaconf import DictConfig, open_dict

from macml.callbacks import events as e
from macml.runner import launch, machine
from macml.runner.errors import BadInput
from macml.runner.policy.plan import Plan
from macml.runner.records import file_names
from macml.runner.records.ranking import FAILURES_TO_GIVE_UP, Sweep, shared_error
from macml.runner.records.sweep_folder import stop_marker
from macml.runner.supervisor.interrupts import Interrupts
from macml.runner.supervisor.process import Workers
from macml.runner.sweep.follower import Follower
from macml.runner.sweep.trial import Task, run_trial


class SerialLauncher:
    """Hydra's basic launcher, but a trial's report is written while the next trains, and its worker is ready."""

    def __init__(self, folder: Path, follower: Follower, interrupts: Interrupts, of_a_script: bool) -> None:
        self._folder = folder
        self._follower = follower
        self._interrupts = interrupts
        self._workers = None if of_a_script else Workers()  # A script imports TensorFlow itself.
        self._plan = Plan()
        self._shares = False
        self.more_to_come = False

    def run(self, names: Sequence[str], pause_at: int | None = None) -> None:
        """Run the named trials one after another, to their end or to the epoch `pause_at`."""
        self._left = list(names)
        with ThreadPoolExecutor(1, "closing") as closer:
            self._run_all(pause_at, closer)
        self._follower.look()

    def _run_all(self, pause_at: int | None, closer: ThreadPoolExecutor) -> None:
        """Run the trials that are left, and have `closer` write each one's report meanwhile."""

        def later(close: Callable[[], object]) -> None:
            closer.submit(int).result()  # One at a time, so that none piles up.
            closer.submit(close)

        while self._left and self._interrupts.signal is None and not stop_marker(self._folder).exists():
            ended = self._follower.ended.values()
            # Before giving up, try the last trial: it differs in every key, so it shows if all would fail.
            doubtful = len(ended) == FAILURES_TO_GIVE_UP - 1 and shared_error(ended) is not None
            name = self._left.pop(-1 if doubtful else 0)
            self._follower.follow_first(name)
            with contextlib.suppress(BadInput):  # The trial says so itself.
                self._shares = launch.stored_job(self._folder / name).may_share_a_worker
            run_trial(
                self._folder / name,
                self._interrupts,
                workers=self._workers,
                readers=[self._stand_by],
                pause_at=pause_at,
                later=later if self._workers else None,
            )
            self._follower.look()

    def _stand_by(self, event: e.Event) -> None:
        """Start the next trial's worker once the present trial's plan is known, if a new one will be needed."""
        if isinstance(event, e.AttemptStarted):
            self._plan = Plan(event.device, event.remedies)
        elif isinstance(event, e.PlanApplied) and self._workers and (self._left or self.more_to_come):
            is_needed = not self._shares or event.device == "gpu"  # A worker on the GPU is often retired.
            if is_needed:
                self._workers.prepare(self._plan)

    def close(self) -> None:
        """End the workers that are waiting."""
        if self._workers is not None:
            self._workers.close()


class PluginLauncher:
    """Runs trials through one of Hydra's launcher plugins, such as joblib."""

    def __init__(
        self, sweep: Sweep, folder: Path, config: DictConfig, context: HydraContext, follower: Follower
    ) -> None:
        self._sweep = sweep
        self._follower = follower
        node = config.hydra.launcher
        self._config = config
        self._at_once = node.get("n_jobs")
        self._folder = folder
        self._context = context
        self.more_to_come = False
        with open_dict(node):
            if node.get("batch_size") == "auto":
                node.batch_size = "1"  # After some skipped trials, joblib would queue many on one process.

    def run(self, names: Sequence[str], pause_at: int | None = None) -> None:
        """Run the named trials, in parallel unless they are a script's that writes to the project."""
        left = list(names)
        # Scripts share the user's folder, so one goes ahead to show whether they write to it.
        while left and self._sweep.script and not (self._has_seen_an_end() or self._scripts_write()):
            self._launch([left.pop(0)], Task(str(self._folder), None, pause_at, takes_turns=True))
            self._follower.look(most=None)
            if stop_marker(self._folder).exists():
                return
            if pause_at is not None:  # A script that has paused has yet to show what it writes at its end.
                break
        takes_turns = bool(self._sweep.script) and (self._scripts_write() or not self._has_seen_an_end())
        if takes_turns and len(left) > 1 and self._scripts_write():
            self._follower.say("The script writes files, so the trials on one machine take turns.")
        if left:
            threads = None if takes_turns else self._threads(len(left))
            self._launch(left, Task(str(self._folder), threads, pause_at, takes_turns))

    def _has_seen_an_end(self) -> bool:
        """Return whether any trial has finished."""
        return any(summary.status == "finished" for summary in self._follower.known.values())

    def _scripts_write(self) -> bool:
        """Return whether any trial has written files that had to be taken out of the project."""
        kept = (file_names.TRIAL_FILES, file_names.SET_ASIDE, file_names.CARRIED)
        return any((self._folder / name / files).exists() for name in self._follower.known for files in kept)

    def _launch(self, names: Sequence[str], task: Task) -> None:
        """Have the plugin run the task for each named trial, and say so if the plugin fails."""
        config = self._config
        if config.hydra.launcher._target_.startswith("macml."):  # Hydra's loader takes only its own plugins.
            launcher = instantiate(config.hydra.launcher)
            launcher.setup(hydra_context=self._context, task_function=task, config=config)
        else:
            launcher = Plugins.instance().instantiate_launcher(self._context, task, config)
        where = [f"hydra.sweep.dir={quoted(self._folder)}", "hydra.output_subdir=null"]
        try:
            for result in launcher.launch([[*where, f"hydra.sweep.subdir={quoted(n)}"] for n in names], 0):
                result.return_value  # noqa: B018  Reading it raises what the task raised.
        except BadInput:
            raise
        except Exception as error:  # A pool or a cluster has broken. What it finished is in the folder.
            print(f"The launcher failed: {type(error).__name__}: {error}", file=sys.stderr)

    def _threads(self, trials: int) -> int | None:
        """Return each parallel trial's share of the CPU's threads, or None to leave that alone."""
        if not self._at_once or "TF_NUM_INTRAOP_THREADS" in os.environ:
            return None
        # joblib counts back from the number of cores.
        at_once = self._at_once if self._at_once > 0 else (os.cpu_count() or 1) + 1 + self._at_once
        return max(1, machine.compute_threads() // max(1, min(at_once, trials)))

    def close(self) -> None:
        """Do nothing, since the plugin ends its own processes."""
        pass


def launcher_for(
    sweep: Sweep,
    config: DictConfig,
    context: HydraContext,
    folder: Path,
    follower: Follower,
    interrupts: Interrupts,
) -> contextlib.closing[SerialLauncher | PluginLauncher]:
    """Return the launcher that the config names, as a block that closes it."""
    node = config.hydra.launcher
    in_turn = node._target_.endswith(".BasicLauncher") or node.get("n_jobs") == 1
    return contextlib.closing(
        SerialLauncher(folder, follower, interrupts, bool(sweep.script))
        if in_turn
        else PluginLauncher(sweep, folder, config, context, follower)
    )


def quoted(path: object) -> str:
    """Return a path as a quoted value in Hydra's grammar."""
    return "'" + str(path).replace("'", "\\'").replace("${", "\\${") + "'"
