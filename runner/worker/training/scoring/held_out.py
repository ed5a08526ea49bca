"""The exported model's answers for the examples that it never trained on: `validation.csv` and `review.json`."""

from __future__ import annotations

import base64
import csv
import io
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from macml.runner.codec import outputs
from macml.runner.codec.description import Description
from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.batching.batches import Batches
from macml.runner.errors import BadInput
from macml.runner.records import file_names
from macml.runner.records.files import replacing, write_json
from macml.runner.records.review import Mistake, Review, Timeline
from macml.runner.records.spreadsheet import as_text_cell
from macml.runner.worker.guard.attempt import Guard
from macml.runner.worker.guard.steps import EvalSteps
from macml.runner.worker.training.assembly.assembling import Assembly
from macml.runner.worker.training.loop.predict import Predictions
from macml.runner.worker.training.scoring.importance import column_importance

MOST_CELLS = 10_000_000
_ROWS_OF_A_STREAM = 100_000
_MOST_MISTAKES = 12
_LONGEST_TEXT = 400
_THUMBNAIL = (112, 112)
_MOST_FORECASTS = 400


def write_held_out(guard: Guard, parts: Assembly, fold: int | None, seed: int) -> None:
    """Predict the held-out examples, and write `validation.csv` and `review.json`.

    Outputs that fit no table are skipped, unless this is a fold, whose answers were asked for.
    """
    split, batches = ("validation", parts.validation) if parts.validation else ("test", parts.test)
    description = parts.description
    folder = guard.folder
    _remove_earlier_answers(folder)
    if batches is None or (fold is None and description["task"] == "unsupervised"):
        return
    try:
        first, *predicted = outputs.columns(description, as_text_cell)
    except BadInput:
        if fold is None:
            return
        raise
    is_too_wide = (
        fold is None
        and len(predicted) > 50
        and len(predicted) * (batches.examples or _ROWS_OF_A_STREAM) > MOST_CELLS
    )
    if is_too_wide and "classes" not in description:
        return
    predict = Predictions(EvalSteps(guard), parts.model)
    mistakes = _Mistakes(parts)
    done = 0
    classes = np.array([as_text_cell(name) for name in description.get("classes", ())], object)
    with (
        replacing(folder / file_names.VALIDATION) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        for x, *rest in batches.dataset(0).as_numpy_iterator():
            raw = predict(x)
            values = outputs.as_array(raw, description)
            rows = _example_numbers(batches, done, len(values))
            ids = [str(row if parts.ids is None else parts.ids[row]) for row in rows]
            names, truth = _truth(rest[0] if rest else None, values, description)
            if names == ["true_class"]:
                mistakes.add_classes(x, rows, ids, truth, values)
                truth = classes[truth, None]
            elif names and description["task"] == "regression":
                mistakes.add_values(x, rows, ids, rest[0][:, 0], values.reshape(len(values), -1)[:, 0])
            if not done:
                answer_names = ["class", "probability"] if is_too_wide else predicted
                writer.writerow([first, "fold", "seed", *names, *answer_names])
            if is_too_wide:
                answers = zip(
                    map(as_text_cell, ids), classes[values.argmax(axis=1)], values.max(axis=1), strict=True
                )
            else:
                answers = outputs.rows(ids, raw, description, as_text_cell)  # type: ignore[assignment]
            writer.writerows(
                [own, fold, seed, *right, *answer]
                for (own, *answer), right in zip(answers, truth, strict=True)
            )
            done += len(values)
    if fold is not None:
        with replacing(folder / file_names.OUT_OF_FOLD) as scratch:
            shutil.copyfile(folder / file_names.VALIDATION, scratch)
    review: Review = {
        "format": 2,
        "split": split,
        "mistakes": mistakes.shown(),
        "timeline": _timeline(parts, split),
        "importance": column_importance(guard, parts, split),
    }
    write_json(folder / file_names.REVIEW, review)


def _remove_earlier_answers(folder: Path) -> None:
    """Delete the `validation.csv` and `review.json` of the weights before a resume.

    A run of an earlier release may share its folder with the user's file of that name, which raises BadInput.
    """
    if (answers := folder / file_names.VALIDATION).exists():
        with answers.open("rb") as file:
            if not file.readline().startswith(b"id,fold,seed,"):
                raise BadInput(f"{answers} is not this run's, and is left as it is")
        answers.unlink()
    (folder / file_names.REVIEW).unlink(missing_ok=True)


def _example_numbers(batches: Batches, done: int, count: int) -> np.ndarray:
    """Return the numbers, in the whole data, of the `count` held-out examples that follow the first `done`."""
    return batches.rows[done : done + count] if isinstance(batches, ArrayBatches) else done + np.arange(count)


def _truth(y: Any, values: np.ndarray, description: Description) -> tuple[list[str], np.ndarray]:
    """Return the names of the columns of true answers, and a batch's class numbers or cells.

    Only a single, flat target has any.
    """
    if isinstance(y, np.ndarray) and description.get("classes"):
        return ["true_class"], y.argmax(axis=1) if y.shape == values.shape else y.reshape(len(y)).astype(int)
    if isinstance(y, np.ndarray) and y.ndim == 2 and description.get("targets"):
        return [f"true_{name}" for name in description["targets"] or ()], y.astype(str)
    return [], np.empty((len(values), 0))


@dataclass
class _Mistakes:
    """The model's worst answers so far: its most confident wrong classes, or the values that are furthest off."""

    parts: Assembly
    worst: list[Mistake] = field(default_factory=list)

    def add_classes(
        self, x: Any, rows: np.ndarray, ids: list[str], truth: np.ndarray, values: np.ndarray
    ) -> None:
        """Consider a batch's wrong answers, and keep the most confident so far, each with its picture or text."""
        classes = self.parts.description["classes"]
        answers = values.argmax(axis=1)
        confidence = values.max(axis=1)
        floor = self.worst[-1]["confidence"] if len(self.worst) == _MOST_MISTAKES else 0
        for at in np.flatnonzero((answers != truth) & (confidence > floor)):
            mistake = self._describe_example(x, at, rows[at], ids[at])
            mistake["truth"] = classes[truth[at]]
            mistake["answer"] = classes[answers[at]]
            mistake["confidence"] = float(confidence[at])
            self.worst.append(mistake)
        self.worst = sorted(self.worst, key=lambda each: -each["confidence"])[:_MOST_MISTAKES]

    def add_values(
        self, x: Any, rows: np.ndarray, ids: list[str], truth: np.ndarray, answers: np.ndarray
    ) -> None:
        """Consider a batch's values for one target, and keep those with the largest errors so far."""
        errors = answers.astype(float) - truth
        floor = abs(self.worst[-1]["error"]) if len(self.worst) == _MOST_MISTAKES else 0
        for at in np.flatnonzero(np.isfinite(errors) & (np.abs(errors) > floor)):
            mistake = self._describe_example(x, at, rows[at], ids[at])
            mistake["truth"] = float(truth[at])
            mistake["answer"] = float(answers[at])
            mistake["error"] = float(errors[at])
            self.worst.append(mistake)
        self.worst = sorted(self.worst, key=lambda each: -abs(each["error"]))[:_MOST_MISTAKES]

    def _describe_example(self, x: Any, at: int, row: int, own_id: str) -> Mistake:
        """Return what the user knows an example by. It lies at `at` in the batch `x`, and at `row` in the data."""
        mistake: Mistake = {"id": own_id}
        if self.parts.lines is not None:
            mistake["line"] = int(self.parts.lines[row])
        if self.parts.description["kind"] == "images":
            mistake["picture"] = x[at].copy()
        elif self.parts.texts is not None:
            text = self.parts.texts[row]
            mistake["text"] = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
        return mistake

    def shown(self) -> list[Mistake]:
        """Return the kept mistakes as `review.json` stores them, with each picture as a base64 PNG."""
        return [
            each | {"picture": _png(each["picture"])} if "picture" in each else each for each in self.worst
        ]


def _png(pixels: np.ndarray) -> str:
    """Return a thumbnail of an image with values from 0 to 1, as a base64 PNG."""
    values = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
    image.thumbnail(_THUMBNAIL)
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _timeline(parts: Assembly, split: str) -> Timeline | None:
    """Return where in `validation.csv` the last forecasts of the first series lie, and their times, or None
    for other data.
    """
    if parts.baselines is None or (past := parts.baselines.past) is None:
        return None
    rows = getattr(parts.baselines.parts, split)
    end = int((past.groups[rows] == past.groups[rows[0]]).sum())
    first = max(0, end - _MOST_FORECASTS)
    return {"first": first, "times": past.times[rows[first:end]].tolist(), "are_dates": past.are_dates}
