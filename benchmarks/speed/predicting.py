"""`Predictor` on batches of eight."""

import time

import numpy as np

from macml.runner import Predictor
from speed.measuring import alternately, ratio

CALLS = 2000


def small_batches(bench):
    folder, x = bench.train("train.epochs=1").folder, np.zeros((8, 8, 8, 1), "float32")
    with Predictor(folder, ["device=cpu"]) as predictor:
        predictor(x)

        def ours():
            began = time.monotonic()
            for _ in range(CALLS):
                predictor(x)
            return CALLS / (time.monotonic() - began)

        figures = alternately(
            bench.rounds, ours, lambda: 1 / bench.plain("predict_loop.py", folder / "model.keras")["seconds"]
        )
    yield ratio("`Predictor` on small batches", *figures, "{:,.0f} calls/s", 50, at_least=True)
