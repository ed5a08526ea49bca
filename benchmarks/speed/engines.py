"""A step through the child, against the same step under Keras on MLX directly."""

import json
import os
import statistics
import subprocess
import sys

from workbench import harness

from speed.measuring import PLAIN, Result, alternately

SCRIPT = PLAIN / "mlx_steps.py"
SETTINGS = ["fallback.start_with=[mlx]", "fallback.race=false", "mlflow.enabled=false"]


def through_the_child(bench):
    for model in ("MLP", "CNN", "LSTM"):

        def ours(model=model):
            run, printed = harness.macml_run(bench.folder(), SCRIPT, model, settings=SETTINGS)
            assert [attempt["engine"] for attempt in run.attempts] == ["mlx"], run.screen
            return json.loads(printed)["seconds"]

        def direct(model=model):
            env = os.environ | {"KERAS_BACKEND": "mlx"}
            return json.loads(subprocess.check_output([sys.executable, SCRIPT, model], env=env))["seconds"]

        sides = alternately(bench.rounds, ours, direct)
        shown = [f"{1000 * statistics.median(side):.3g} ms" for side in sides]
        allowed = max(1.0, 100 * statistics.median(sides[1]))  # 1 ms, or a tenth of the step.
        more = [1000 * (a - b) for a, b in zip(*sides, strict=True)]
        yield Result(f"MLX through the child: {model}", more, allowed, False, "{:+.2f} ms", *shown)
