"""The supervisor's own CPU and memory, with MLflow on."""

import time

import psutil
from workbench import harness

from speed.measuring import Result, megabytes
from speed.stepping import TRAINING_ONLY

STEPS, EPOCHS = 1_000_000, 100


def a_million_steps(bench):
    cwd, path = bench.folder(), bench.arrays(32 * STEPS // EPOCHS, (8,))
    job = [
        "data=arrays",
        f"data.path={path}",
        "model=mlp",
        "model.units=32",
        *TRAINING_ONLY,
        f"train.epochs={EPOCHS}",
    ]
    process, samples = harness.start(cwd, "hydra.run.dir=run", *job), []
    while process.poll() is None:
        samples.append((time.time(), sum(psutil.Process(process.pid).cpu_times()[:2]), megabytes(process)))
        time.sleep(0.5)
    run = harness.finish(process, cwd)
    assert (run.exit_status, run.summary["steps"]) == (0, STEPS), run.screen
    ends = [epoch["time"] for epoch in run.events("EpochEnded")]
    # From the tenth epoch, by when MLflow has been imported.
    (began, used, small), *_, (ended, spent, large) = (s for s in samples if ends[9] <= s[0] <= ends[-1])
    share, sizes = (spent - used) / (ended - began), f"{small:.0f} to {large:.0f} MB"
    yield Result(
        "the supervisor's share of a core", [share], 0.02, shown="{:.1%}", ours=f"over {ended - began:.0f} s"
    )
    yield Result("its memory at step 1,000,000, over 100,000", [large / small], 1.05, ours=sizes)
