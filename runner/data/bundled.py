"""Real data that ships inside scikit-learn, and so needs no network."""

from __future__ import annotations

import importlib.metadata

import numpy as np

from macml.configs.data_types import Bundled
from macml.configs.spelling import suggestion
from macml.runner.codec.description import Description
from macml.runner.data.batching.array_batches import batches_of_parts
from macml.runner.data.source import Data, Request, fingerprint, statistics
from macml.runner.data.splits import Population, split
from macml.runner.errors import BadInput

NAMES = ("digits", "diabetes")


def load(config: Bundled, request: Request) -> Data:
    """Load scikit-learn's digits or diabetes data, and split it into batches."""
    if config.name not in NAMES:
        raise BadInput(f"data.name cannot be {config.name}.{suggestion(config.name, NAMES)}")
    description: Description
    if config.name == "digits":
        pixels, y = _digits()
        x = (pixels / 16).astype(np.float32).reshape(-1, 8, 8, 1)
        y = y.astype(np.int32)
        parts = split(Population(len(y), labels=y), config)
        description = {"kind": "images", "task": "classification", "classes": list("0123456789")}
        outputs = 10
        facts = {}
    else:
        from sklearn.datasets import load_diabetes

        x, y = load_diabetes(return_X_y=True, scaled=False)
        x = x.astype(np.float32)
        y = y.astype(np.float32)[:, None]
        parts = split(Population(len(y)), config)
        description = {"kind": "arrays", "task": "regression", "targets": ["progression"]}
        outputs = 1
        facts = {"statistics": statistics(x, parts.train)}
    train, validation, test = batches_of_parts((x, y), parts, request)
    return Data(
        config.name, train, validation, test, fingerprint(x, y), description, outputs, y[parts.train], facts
    )


def _digits() -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and labels of the digits, straight from scikit-learn's file.

    Importing scikit-learn takes longer than the default job trains.
    """
    package = importlib.metadata.distribution("scikit-learn")
    try:
        table = np.loadtxt(str(package.locate_file("sklearn/datasets/data/digits.csv.gz")), delimiter=",")
    except OSError:
        from sklearn.datasets import load_digits

        return load_digits(return_X_y=True)
    return table[:, :-1], table[:, -1]
