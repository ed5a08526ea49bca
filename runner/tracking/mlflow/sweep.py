"""A sweep's parent run. The trials find it by its key. As with them, a store that fails costs nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from macml.callbacks.events import Tracked
from macml.runner.records import file_names
from macml.runner.records.job import SWEEP_TAG
from macml.runner.records.ranking import Ranking, Sweep
from macml.runner.records.secrets import Secrets, without_login
from macml.runner.tracking import sentences
from macml.runner.tracking.mlflow.background import NO_ANSWER, StoreThread
from macml.runner.tracking.mlflow.locations import LONGEST_VALUE, safe_key
from macml.runner.tracking.mlflow.report_copy import report_for_mlflow
from macml.runner.tracking.mlflow.run_tags import as_markdown

_SECONDS_A_TRIAL = 0.5
_ARTIFACTS = (file_names.RESULTS, file_names.REPORT, file_names.OUT_OF_FOLD)


class SweepTracker:
    """Keeps a sweep's parent run in MLflow."""

    def __init__(self, sweep: Sweep, folder: Path) -> None:
        """Keep the sweep and its folder. The store is not opened before `start`."""
        self._sweep = sweep
        self._folder = folder
        self._secrets = Secrets.of_overrides(sweep.overrides)
        self._background: StoreThread | None = None
        self._problem: str | None = None
        self.tracked: Tracked | None = None

    def start(self) -> None:
        """Begin to open the sweep's parent run in the background, if MLflow is enabled."""
        if self._sweep.mlflow.enabled:
            background = self._background = StoreThread(str(self._sweep.mlflow.tracking_uri))
            background.start(lambda: background.tries(self._open))

    def behind(self, ranking: Ranking) -> list[str]:
        """Return the folder names of the trials whose MLflow run is missing, or has a status that is out of date."""
        found: list[str] = []

        def compare() -> None:
            """Add to `found` each trial whose status differs from that of its MLflow run."""
            from macml.runner.tracking.mlflow.store import STATUSES

            statuses = {
                run.info.run_id: (run.info.status, run.data.tags.get("status") == "pruned")
                for run in self._children()
            }
            found.extend(
                name
                for name, summary in ranking.summaries.items()
                if statuses.get(summary.mlflow_run_id)
                != (STATUSES[summary.status], summary.status == "pruned")
            )

        self._run_in_background(compare)
        return found

    def finish(self, ranking: Ranking, status: str) -> str | None:
        """Log the sweep's results and end its parent run. Return what is wrong with the store, if anything."""
        self._run_in_background(lambda: self._close(ranking, status))
        return self._problem

    def abandon(self) -> None:
        """End the sweep's parent run as FAILED."""
        self._run_in_background(lambda: self._client.set_terminated(self._id, "FAILED"))

    def _run_in_background(self, work: Callable[[], None]) -> None:
        """Do `work` on the store's thread once earlier work has ended, wait for it, and keep any problem."""

        def once_open() -> None:
            """Open the parent run if it is not open yet, and then do the work."""
            if self.tracked is None:
                self._open()
            work()

        background = self._background
        extra = _SECONDS_A_TRIAL * len(self._sweep.trials)
        if background is None or (self._problem == NO_ANSWER and background.is_busy):
            return
        self._problem = background.outcome(extra)
        if not background.is_busy:
            background.start(lambda: background.tries(once_open))
            self._problem = background.outcome(extra)

    def _open(self) -> None:
        """Open the store, and find or create the sweep's parent run."""
        from macml.runner.tracking.mlflow import store

        sweep = self._sweep
        uri = str(self._sweep.mlflow.tracking_uri)
        self._client, experiment_id = store.open_experiment(uri, sweep.mlflow.experiment)
        given = sweep.mlflow.run_name
        name = self._secrets.hide(given or f"{self._folder.name}: {sentences.sweep_name(sweep)}")
        tags = {"mlflow.source.name": "macml sweep", "macml.folder": str(self._folder)}
        run = store.take_run(
            self._client, experiment_id, sweep.key, sweep.began, name, tags, may_rename=not given
        )
        self._id = run.info.run_id
        self.tracked = Tracked(without_login(uri), experiment_id, self._id)

    def _children(self) -> Iterator[Any]:
        """Yield the MLflow run of each of the sweep's trials."""
        assert self.tracked is not None
        query = f"tags.`{SWEEP_TAG}` = '{self._sweep.key}'"
        token = None
        while True:
            page = self._client.search_runs(
                [self.tracked.experiment_id], query, max_results=50, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _close(self, ranking: Ranking, status: str) -> None:
        """Log the winner, the description and the result files to the parent run, and end it with this status."""
        from macml.runner.tracking.mlflow import store

        client = self._client
        hide = self._secrets.hide
        best = ranking.best
        children = list(self._children())
        self._tag_children(children, ranking)
        # The sweep ended with its last trial, however much later it is logged.
        ended = max(filter(None, (run.info.end_time for run in children)), default=None)
        told = sentences.sweep_sentences(ranking)
        faults = dict.fromkeys(kind for candidate in ranking.candidates for kind in candidate.faults)
        tags = {
            "mlflow.note.content": "\n\n".join(as_markdown(hide(sentence)) for sentence in told),
            "overrides": hide(" ".join(self._sweep.overrides)),
            "trial_faults": ",".join(faults) or "none",
        }
        if best is not None:
            tags["winner"] = hide(best.name)
            metric = safe_key(f"best_{ranking.objective}")
            if client.get_run(self._id).data.metrics.get(metric) != best.mean:
                client.log_metric(self._id, metric, best.mean, step=len(ranking.summaries))
        for key, value in tags.items():
            client.set_tag(self._id, key, value[:LONGEST_VALUE])
        for path in (self._folder / name for name in _ARTIFACTS):
            if path.exists():
                text = hide(path.read_text(encoding="utf-8"))
                client.log_text(
                    self._id, report_for_mlflow(text) if path.suffix == ".html" else text, path.name
                )
        store.end_run(client, self._id, status, ended)

    def _tag_children(self, children: list[Any], ranking: Ranking) -> None:
        """Give each trial's run its parent, tag those of the best candidate, and end any that is still marked
        as running.
        """
        winners = ranking.best.trials if ranking.best else []
        best = {summary.mlflow_run_id for _, summary in winners if summary}
        for run in children:
            run_id = run.info.run_id
            tags = run.data.tags
            if tags.get("mlflow.parentRunId") != self._id:
                self._client.set_tag(run_id, "mlflow.parentRunId", self._id)
            if run_id in best and "best" not in tags:
                self._client.set_tag(run_id, "best", "true")
            elif run_id not in best and "best" in tags:
                self._client.delete_tag(run_id, "best")
            if run.info.status == "RUNNING":  # Its machine was lost, and the trial ran again on another.
                self._client.set_terminated(run_id, "KILLED")
