"""What a step costs on a device with Metal's kernels: launches, copies, and waits for the device. Counts, not times."""

import json
import math

from models.shipped import JOBS

from speed.measuring import ratio

METAL = {"metal": True}
# Checks and checkpoints go by the clock, and are no part of a step.
COUNTED = [
    "+callbacks.counting._target_=device.counting.Counting",
    "train.epochs=2",
    "train.score_test=false",
    "fallback.race=false",
    "fallback.parity=false",
    "checkpoint.every_seconds=1e6",
    "mlflow.enabled=false",
    "hydra.mode=RUN",
]


def counts(bench, job, faults=METAL):
    """Ours and plain Keras's, each for one step."""
    run = bench.train(*job, *COUNTED, faults=faults)
    assert not run.faults, run.screen
    ours = json.loads(next(line for line in run.screen.splitlines() if line.startswith("{")))
    plain = bench.plain("counted_fit.py", *job, faults=faults)
    return ours, plain


def rows(name, sides, launches=1.0, waits=math.inf, copies=1.0):
    """Waits vary with the order in which threads launch and copy, so most rows set them no goal."""
    for kind, goal in (("launches", launches), ("copies", copies), ("waits", waits)):
        yield ratio(f"{kind} in a step: {name}", *([side[kind]] for side in sides), "{:,.2f}", goal)


def main_rows(bench):
    for depth in (8, 20):
        job = [
            "data=arrays",
            f"data.path={bench.arrays(200, (32, 32, 3))}",
            "model=resnet",
            f"model.depth={depth}",
        ]
        yield from rows(
            f"ResNet-{depth} under Adam", counts(bench, [*job, "train.batch_size=2"]), launches=0.35
        )
    mlp = ["data=arrays", f"data.path={bench.arrays(32 * 6000, (16,))}", "model=mlp", "model.units=64"]
    yield from rows("a small MLP", counts(bench, mlp), waits=0.1)


def shipped(bench):
    for name, job in JOBS.items():
        yield from rows(name, counts(bench, [*job(bench.folder()), "train.batch_size=4"]))


def masked(bench):
    for name in ("lstm on text", "gru on text"):
        sides = counts(bench, [*JOBS[name](bench.folder()), "train.batch_size=4"])
        yield from rows(name, sides, launches=0.1, copies=0.01)
