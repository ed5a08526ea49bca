"""Hands a run's model over: a folder that predicts on another machine, and holds no row of the data."""

from __future__ import annotations

import math
from pathlib import Path

from macml.runner.codec.description import Description
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.catalog import is_live
from macml.runner.records.exported_model import ExportRecord, write_export
from macml.runner.records.run_folder import our_file, stored_job, story_of
from macml.runner.records.secrets import Secrets
from macml.runner.records.trained_run import description_for_predicting, own_modules, run_in
from macml.runner.tracking.sentences import metrics_line

_EXAMPLE_INPUTS = {"table": "rows.csv", "series": "rows.csv", "text": "texts.csv", "images": "images/"}


def export_run(named: Path, destination: Path) -> None:
    """Write the model of a finished run, or of a sweep's winner, to a new folder. Raises BadInput."""
    folder = run_in(named)
    job = stored_job(folder)
    story = story_of(folder)
    model = our_file(folder, file_names.MODEL)
    if story.status != "finished" or is_live(folder):
        raise BadInput(
            f"{folder} has not finished. Wait for it, or finish it with: macml-train resume={folder}"
        )
    if story.exported is None or not model.is_file():
        raise BadInput(f"{folder} has no {file_names.MODEL} to export.")
    definitions = story.exported.details.get("definitions")
    if definitions is None and job.kind.from_config and own_modules(job.arguments):
        raise BadInput(
            f"An earlier macml-train made {folder}, and did not store the code of its layers. Train it on for an "
            f"epoch with: macml-train resume={folder} train.epochs={story.epochs + 1}"
        )
    if definitions and "problem" in definitions:
        raise BadInput(f"The model in {folder} cannot be exported: {definitions['problem']}.")
    copies = {file_names.MODEL: model}
    if definitions and definitions["names"]:
        copies[file_names.DEFINITIONS] = our_file(folder, file_names.DEFINITIONS)
    record = ExportRecord(
        name=Secrets.of_job(job).hide(job.name),
        metrics={name: value for name, value in story.metrics.items() if math.isfinite(value)},
        verified=story.trust.verified,
        versions=dict(story.applied.versions) if story.applied else {},
    )
    description = description_for_predicting(folder)
    write_export(
        destination, record, description, _note(record, description, file_names.DEFINITIONS in copies), copies
    )


def _note(record: ExportRecord, description: Description, carries_code: bool) -> str:
    """Write the short page that tells the recipient how to use the model."""
    example = _EXAMPLE_INPUTS.get(description["kind"], "examples.npy")
    output = "predictions.csv" if description["kind"] in _EXAMPLE_INPUTS else "predictions.npy"
    versions = " and ".join(f"{name} {version}" for name, version in record.versions.items())
    usage = [
        "To predict, install macml-train and run this in the present folder:",
        f"    macml-predict run=. input={example} output={output}",
    ]
    if "torch" in record.versions:
        usage = [
            "To use it, set `KERAS_BACKEND=torch` and load it in Python:",
            f'    keras.models.load_model("{file_names.MODEL}")',
        ]
    paragraphs = [
        f"# {record.name}",
        f"This model was trained with macml-train, on {versions or 'Keras'}. "
        f"Its scores: {metrics_line(record.metrics) or 'none'}. "
        f"Its result is {'' if record.verified else 'not '}verified.",
        *usage,
        f"`{file_names.MODEL}` is the Keras model, and `{file_names.INPUTS}` says how raw input is encoded for it. That "
        "encoding may name columns, categories and words of the training data, but this folder holds none of its rows.",
    ]
    if carries_code:
        paragraphs.append(
            f"`{file_names.DEFINITIONS}` holds the model's own Python code, which runs when the model is loaded. Use it "
            "only if you trust its author, and with the same minor version of Python."
        )
    return "\n\n".join(paragraphs)
