"""Writes `model.keras`: the layers and weights, with no optimizer and no trace of a remedy."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from macml.callbacks.events import ModelExported, Notice, Report
from macml.callbacks.keras_compat import uncompiled
from macml.runner.records import file_names
from macml.runner.records.files import replacing
from macml.runner.records.run_folder import our_file


def export(folder: Path, report: Report, model: keras.Model, details: dict[str, Any]) -> None:
    """Save the model as `model.keras` and report it or, if Keras cannot, save its weights alone and say so."""
    try:
        with (
            replacing(our_file(folder, file_names.MODEL)) as scratch,
            uncompiled(model),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            model.save(scratch)
    except (NotImplementedError, TypeError, ValueError) as error:
        # The night's training is worth more than the file format.
        with replacing(our_file(folder, file_names.WEIGHTS)) as scratch:
            np.savez(scratch, *model.get_weights())
        cause = " ".join(str(error).split()).partition(". ")[0]
        report(Notice(f"Keras cannot save this model ({cause}). Its get_weights() list is in weights.npz."))
        return
    report(ModelExported({**details, "inputs": _specs(model, "inputs"), "outputs": _specs(model, "outputs")}))


def _specs(model: keras.Model, side: str) -> list[dict[str, Any]]:
    """Return the name, shape and dtype of each of the model's "inputs" or "outputs"."""
    tensors = getattr(model, side, None) or []
    return [
        {
            "name": tensor.name,
            "shape": list(tensor.shape),
            "dtype": getattr(tensor.dtype, "name", tensor.dtype),
        }
        for tensor in tensors
    ]
