"""One MLflow run for all attempts. Every method may be called again after a failure, and adds nothing twice."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import yaml

from macml.callbacks.events import Tracked
from macml.runner.records import file_names
from macml.runner.records.job import SWEEP_TAG, Job
from macml.runner.records.run_folder import our_file, story_of
from macml.runner.records.secrets import Secrets, without_login
from macml.runner.records.story import Story
from macml.runner.records.trained_run import earlier_run
from macml.runner.tracking.curves import Point
from macml.runner.tracking.mlflow import run_tags, store
from macml.runner.tracking.mlflow.locations import LONGEST_VALUE, safe_key
from macml.runner.tracking.mlflow.model import log_model, logged_models
from macml.runner.tracking.mlflow.report_copy import report_for_mlflow
from macml.runner.tracking.mlflow.store import mlflow
from macml.runner.tracking.parameters import parameters

_POINTS_A_CALL = 1000
_FORMAT_TAG = "macml.format"


class MlflowRun:
    """Sends one run's parameters, points, tags, artifacts and model to its MLflow run."""

    def __init__(self, job: Job, folder: Path, story: Story, on_answer: Callable[[], None]) -> None:
        """Open the store, end its orphaned runs, find or create this one, and send its parameters."""
        self._job = job
        self._folder = folder
        self._story = story
        self._on_answer = on_answer
        self._secrets = Secrets.of_job(job)
        self._tags_sent: dict[str, str] = {}
        self._parent: str | None = None
        uri = str(job.settings.mlflow.tracking_uri)
        on_answer()
        self._client, experiment_id = store.open_experiment(uri, job.settings.mlflow.experiment)
        store.end_orphaned_runs(self._client)
        run = self._find_or_create(experiment_id)
        self._id = run.info.run_id
        self._numbers_fits_from_0 = job.kind.owns_its_process and _FORMAT_TAG not in run.data.tags
        self.tracked = Tracked(without_login(uri), experiment_id, self._id)
        self._send_params(run.data.params)

    def _find_or_create(self, experiment_id: str) -> mlflow.entities.Run:
        """Return this run's MLflow run, marked as running, and create it if there is none."""
        started = self._story.started
        assert started is not None
        tags = self._secrets.hide(run_tags.lasting_tags(self._job, started)) | {_FORMAT_TAG: "2"}
        name = self._secrets.hide(run_tags.run_name(self._job, self._folder.resolve()))
        is_ours = SWEEP_TAG in self._job.tags or not self._job.settings.mlflow.run_name
        return store.take_run(
            self._client, experiment_id, started.key, started.time, name, tags, may_rename=is_ours
        )

    def _send_params(self, known: dict[str, str]) -> None:
        """Log the parameters that the store does not have yet, and each changed one as a `resumed.` tag."""
        config = parameters(self._job, self._story)
        params = {safe_key(key): str(value)[:LONGEST_VALUE] for key, value in config.items()}
        # A param cannot change, so what a resume changed becomes a tag.
        changed = {f"resumed.{key}": value for key, value in params.items() if known.get(key, value) != value}
        self._client.log_batch(
            self._id,
            params=[mlflow.entities.Param(key, value) for key, value in params.items() if key not in known],
            tags=[mlflow.entities.RunTag(key, value) for key, value in changed.items()],
        )

    def send_points(self, points: list[Point]) -> None:
        """Log points as metrics in batches, and take out of the list what the store has accepted."""
        while points:
            batch = points[:_POINTS_A_CALL]
            metrics = [
                mlflow.entities.Metric(safe_key(point.name), point.value, int(point.time * 1000), point.step)
                for point in (_as_in_format_1(batch) if self._numbers_fits_from_0 else batch)
            ]
            self._client.log_batch(self._id, metrics=metrics)
            del points[:_POINTS_A_CALL]
            self._on_answer()

    def send_tags(self) -> None:
        """Log the tags that have changed since they were last sent, with a sweep's parent run among them."""
        tags = run_tags.changing_tags(self._story, self._folder, self._secrets.hide)
        if self._parent is None and (sweep := self._job.tags.get(SWEEP_TAG)):
            parent = store.find_run(self._client, self.tracked.experiment_id, sweep)
            self._parent = parent and parent.info.run_id
        if self._parent is not None:
            tags["mlflow.parentRunId"] = self._parent
        new = {key: value[:LONGEST_VALUE] for key, value in tags.items() if self._tags_sent.get(key) != value}
        if new:
            self._client.log_batch(self._id, tags=[mlflow.entities.RunTag(*tag) for tag in new.items()])
            self._tags_sent = tags
            self._on_answer()

    def close(self) -> None:
        """Log the final parameters, the dataset, the artifacts and the model, and end the MLflow run with its status."""
        story = self._story
        try:
            if self._job.kind.owns_its_process:
                store.end_orphaned_runs(self._client, script_has_ended=True)
            self._send_params(self._client.get_run(self._id).data.params)
            self._send_dataset()
            self._link_to_the_earlier_run()
            self._send_artifacts()
            if story.status == "finished" and story.exported is not None:
                log_model(self._client, self.tracked, self._job, self._folder, story, self._on_answer)
        finally:
            ended = int(story.ended.time * 1000) if story.ended else None
            store.end_run(self._client, self._id, story.status, ended)

    def _send_dataset(self) -> None:
        """Log the data's name, fingerprint and size as the run's training input."""
        if (data := self._story.data) is not None:
            profile = f'{{"num_rows": {data.examples}}}' if data.examples else None
            dataset = mlflow.entities.Dataset(
                data.name[:500], data.fingerprint[:32], "code", "{}", profile=profile
            )
            context = mlflow.entities.InputTag("mlflow.data.context", "training")
            self._client.log_inputs(self._id, [mlflow.entities.DatasetInput(dataset, [context])])

    def _link_to_the_earlier_run(self) -> None:
        """If this run trains another further, tag it with that run's id and log that run's model as an input."""
        folder = earlier_run(self._job.arguments) if self._job.kind.from_config else None
        earlier = folder and story_of(folder).tracked
        if not earlier:
            return
        self._client.set_tag(self._id, "continues", earlier.run_id)
        if (
            earlier.tracking_uri == self.tracked.tracking_uri
            and not self._client.get_run(self._id).inputs.model_inputs
        ):
            for model in logged_models(self._client, earlier)[:1]:
                self._client.log_inputs(self._id, models=[mlflow.entities.LoggedModelInput(model.model_id)])

    def _send_artifacts(self) -> None:
        """Upload the config, summary, `inputs.json`, report and logs, without secrets or the user's examples."""
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch)
            config = self._secrets.hide(self._job.arguments)
            (staged / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
            (staged / file_names.LOGS).mkdir()
            for pattern in (
                our_file(self._folder, file_names.SUMMARY).name,
                file_names.INPUTS,
                our_file(self._folder, file_names.REPORT).name,
                f"{file_names.LOGS}/*.log",
            ):
                for path in self._folder.glob(pattern):
                    text = self._secrets.hide(path.read_text(encoding="utf-8", errors="replace"))
                    if path.suffix == ".html":
                        text = report_for_mlflow(text)
                    (staged / path.relative_to(self._folder)).write_text(text, encoding="utf-8")
            self._client.log_artifacts(self._id, scratch)
        self._on_answer()


def _as_in_format_1(points: list[Point]) -> list[Point]:
    """Rename points for a script's run that an earlier release began, which keeps its names: `loss` for the
    first call, then `fit_1/loss`.
    """
    renamed = []
    for point in points:
        if found := re.fullmatch(r"fit_(\d+)/(.*)", point.name):
            fit = int(found[1]) - 1
            renamed.append(point._replace(name=f"fit_{fit}/{found[2]}" if fit else found[2]))
        elif point.name.startswith("system/"):
            renamed.append(point)
    return renamed
