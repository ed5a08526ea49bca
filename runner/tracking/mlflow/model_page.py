"""What a logged model's page shows. Each must be named "model" for `runs:/ID/model`, so these tell them apart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from macml.callbacks.events import Tracked
from macml.runner.records.job import Job
from macml.runner.records.secrets import Secrets
from macml.runner.records.story import Story
from macml.runner.tracking import sentences
from macml.runner.tracking.epochs import Learning
from macml.runner.tracking.mlflow.locations import LONGEST_VALUE, safe_key
from macml.runner.tracking.mlflow.run_tags import as_markdown
from macml.runner.tracking.mlflow.store import mlflow


def model_tags(client: Any, run: Tracked, job: Job, folder: Path, story: Story) -> dict[str, str]:
    """Return a logged model's tags: its run, job, folder and epoch, and a description that says how to call it."""
    hide = Secrets.of_job(job).hide
    run_name = client.get_run(run.run_id).info.run_name
    learning = Learning.of_fit(story)
    takes = (
        "raw input, as macml-predict does"
        if job.kind.from_config
        else "the arrays that the script's model takes"
    )
    paragraphs = [
        f"The model of the run {run_name}. {learning.length_sentence}",
        f"It takes {takes}. Call it like this:",
    ]
    code = (
        "import mlflow\n"
        f'model = mlflow.pyfunc.load_model("runs:/{run.run_id}/model")\n'
        "model.predict(model.input_example)  # Or your own data, in the form of this made-up example."
    )
    scores = sentences.metrics_line(story.metrics, separator=", ")
    text = [
        *(as_markdown(hide(each)) for each in paragraphs),
        f"```python\n{code}\n```",
        as_markdown(hide(scores)),
    ]
    tags = {
        "run": run_name,
        "job": hide(job.name),
        "macml.folder": str(folder),
        "mlflow.note.content": "\n\n".join(text),
    }
    if learning.exported:
        tags["exported_epoch"] = str(learning.exported)
    return {name: value[:LONGEST_VALUE] for name, value in tags.items()}


def link_metrics(client: Any, run: Tracked, model_id: str, story: Story) -> None:
    """Give a logged model the scores of its weights.

    MLflow also files a model's metric under its run. So each is the run's own last point again, which adds none.
    """
    scores = {safe_key(name) for name in story.metrics}
    last_points = client.get_run(run.run_id).data.to_proto().metrics
    metrics = [
        mlflow.entities.Metric(
            point.key, point.value, point.timestamp, point.step, model_id, run_id=run.run_id
        )
        for point in last_points
        if point.key in scores
    ]
    client.log_batch(run.run_id, metrics=metrics)
