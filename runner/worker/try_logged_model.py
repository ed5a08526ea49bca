"""A process of its own that loads a model as MLflow will, and compares its answers with the trained model's.

Its arguments are the model's staged folder, the name of the codec in it, and the run's tried batch. It prints what is
wrong, if anything, as its last line, and then exits with status 1.
"""

from __future__ import annotations

import importlib
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np

from macml.runner.worker.remedies.plugin_block import block_plugins


def find_problem(staged: Path, package: str, tried_batch: Path) -> str | None:
    """Return why the staged model is not the trained one, or None if it gives the same answers."""
    sys.path.insert(0, str(staged / "code"))
    keras_file = importlib.import_module(f"{package}.keras_file")  # The copy that the model carries.
    code = json.loads((staged / "data" / "code.json").read_text(encoding="utf-8"))
    inputs, trained_answers = pickle.loads(tried_batch.read_bytes())
    try:
        model = keras_file.load_logged(staged / "data", code)
        if trained_answers is None:
            return None
        answers = keras_file.answer_with_fixed_draws(sys.modules[code["keras"]], model, inputs)
    except Exception as error:
        cause = (
            " ".join(str(error).rpartition("Exception encountered")[2].split()).lstrip(": ")[:300].rstrip(".")
        )
        return f"in a fresh process it fails with {type(error).__name__}: {cause}"
    is_half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in model._flatten_layers())
    pairs = zip(answers, trained_answers, strict=False)
    if len(answers) != len(trained_answers) or not all(
        _agree(*pair, 3e-2 if is_half else 1e-4) for pair in pairs
    ):
        return "in a fresh process it predicts differently from the trained model"
    return None


def _agree(answer: Any, trained: Any, tolerance: float) -> bool:
    """Return whether two outputs are equal or, if they are floats, differ by at most this share of their size."""
    if answer.shape != trained.shape or trained.dtype.kind not in "fV":
        return np.array_equal(answer, trained)
    answer = answer.astype(float)
    trained = trained.astype(float)
    scale = np.abs(trained[np.isfinite(trained)]).max(initial=0)
    return np.allclose(answer, trained, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


if __name__ == "__main__":
    block_plugins()
    problem = find_problem(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    print(f"\n{problem or ''}")
    sys.exit(problem is not None)
