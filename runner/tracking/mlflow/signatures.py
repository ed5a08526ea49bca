"""A logged model's signature and input example. The example is made up, and holds none of the user's data."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from macml.runner.codec import outputs
from macml.runner.codec.description import Description, Encoding, FeatureStep
from macml.runner.codec.reading import ID_NAMES, Reading
from macml.runner.errors import BadInput
from macml.runner.tracking.mlflow.store import mlflow

_MOST_EXAMPLE_CELLS = 200_000
_SECONDS_A_DAY = 86_400
_Schema = mlflow.types.Schema
_ColSpec = mlflow.types.ColSpec


def of_arrays(details: dict[str, Any]) -> tuple[Any, Any]:
    """Return the MLflow signature and an input example of zeros for a script's model, from the `details` of
    `ModelExported`.
    """
    if not (details.get("inputs") and details.get("outputs")):
        return None, None
    taken, given = (_tensors(details[side]) for side in ("inputs", "outputs"))
    # MLflow would refuse the float64 arrays that Keras takes, and that the model may have been trained on.
    return _unenforced_signature(taken, given), _zeros(taken)


def of_raw_input(description: Description) -> tuple[Any, Any]:
    """Return the MLflow signature and a made-up input example for a model that takes raw rows, text, images or arrays."""
    kind = description["kind"]
    answers = _answers(description)
    if kind in ("table", "series"):
        example = _example_rows(description["encoding"])
        encoding = description["encoding"]
        # MLflow drops every column that the signature does not name.
        ids = filter(None, [encoding.get("id"), *ID_NAMES])
        # Any type, since a cell may be 12.5 or "12,50 €". Optional, so that our own message names what is missing.
        any_type = mlflow.types.schema.AnyType()
        columns = [_ColSpec(any_type, name, required=False) for name in dict.fromkeys([*example, *ids])]
        return mlflow.models.ModelSignature(_Schema(columns), answers), example
    if kind == "text":
        taken = _Schema([_ColSpec("string")])
        example = ["An example."]
    elif kind == "images":
        height, width, _ = description["inputs"]["shape"]
        file = io.BytesIO()
        Image.new("L", (width, height), "grey").save(file, "PNG")
        taken = _Schema([_ColSpec("binary")])
        example = [base64.b64encode(file.getvalue()).decode()]
    else:
        taken = _tensors(_named_inputs(description["inputs"]))
        example = _zeros(taken)
        example = (
            list(example.values())
            if isinstance(example, dict) and isinstance(description["inputs"], list)
            else example
        )
    # No one schema admits both files and arrays.
    return _unenforced_signature(taken, answers), example


def _unenforced_signature(taken: Any, given: Any) -> Any:
    """Return a signature that MLflow shows, while it leaves the checking of inputs to the model."""
    signature = mlflow.models.ModelSignature(taken, given)
    signature._is_signature_from_type_hint = True
    return signature


def _answers(description: Description) -> Any:
    """Return the MLflow schema of the table of predictions, or None if the outputs fit no table."""
    try:
        names = outputs.columns(description)
    except BadInput:
        return None
    heads = description.get("heads") or []
    words = {"id", *(f"{head['name']}_class" for head in heads)}
    if "classes" in description:
        words.add("class")
    return _Schema([_ColSpec("string" if name in words else "double", name) for name in dict.fromkeys(names)])


def _example_rows(encoding: Encoding) -> pd.DataFrame:
    """Return a made-up input frame with the model's columns: one row or, for a series, one window.

    Each number and date is its column's mean, and each label is one that the model knows, so none gives a warning.
    """
    count = encoding.get("window", 1)
    read = Reading.of_run(encoding).columns
    steps = {step["name"]: step for step in encoding["features"]}
    ordering = (
        list(filter(None, [encoding.get("time"), *encoding.get("order_by", ())]))
        if "window" in encoding
        else []
    )
    for name in ordering:
        steps.setdefault(name, {"name": name, "kind": read[name].kind if name in read else "number"})
    if "window" in encoding and encoding["group"]:
        steps.setdefault(encoding["group"], {"name": encoding["group"], "kind": "label"})
    return pd.DataFrame({name: _example_cells(step, count, name in ordering) for name, step in steps.items()})


def _example_cells(step: FeatureStep, count: int, is_increasing: bool) -> list[Any]:
    """Return `count` typical cells of a column, which increase if the column puts a series in order."""
    if step["kind"] == "label":
        return [next(filter(None, step.get("categories", ())), "example")] * count
    mean = step.get("mean", 0.0)
    offsets = np.arange(count) if is_increasing else np.zeros(count)
    if step["kind"] == "number":
        return (mean + offsets).tolist()
    is_date = step["kind"] == "date"
    moments = pd.to_datetime(mean + offsets * (_SECONDS_A_DAY if is_date else 1), unit="s")
    return moments.strftime("%Y-%m-%d" if is_date else "%H:%M:%S").tolist()


def _named_inputs(spec: Any) -> list[dict[str, Any]]:
    """Return the model's inputs as a list of specs, each with a name and with a batch axis."""
    if isinstance(spec, list):
        spec = {f"input_{place}": each for place, each in enumerate(spec)}
    elif isinstance(spec.get("dtype"), str):
        spec = {"input": spec}
    return [{**each, "name": name, "shape": [None, *each["shape"]]} for name, each in spec.items()]


def _tensors(specs: Sequence[dict[str, Any]]) -> Any:
    """Return an MLflow tensor schema for these specs, with -1 for each unknown size."""
    return _Schema(
        [
            mlflow.types.TensorSpec(
                np.dtype({"string": "str", "bfloat16": "float32"}.get(spec["dtype"], spec["dtype"])),
                [-1, *(-1 if size is None else size for size in spec["shape"][1:])],
                spec["name"] if len(specs) > 1 else None,
            )
            for spec in specs
        ]
    )


def _zeros(schema: Any) -> Any:
    """Return an input example of zeros for a tensor schema, or None if it would be too large."""
    arrays = {spec.name: np.zeros(np.abs(spec.shape), spec.type) for spec in schema.inputs}
    if sum(array.size for array in arrays.values()) > _MOST_EXAMPLE_CELLS:
        return None
    return arrays.get(None, arrays)
