"""Seeded histories of faults with real workers, on the Metal-shaped device. Each result must be the CPU's.

In every history the GPU turns wrong at some step and stays so until its process ends. Some then crash, hang, run
out of remedies and are resumed, or lose their supervisor and are resumed. Half train, and half predict.
"""

import os
import random
import sys

import numpy as np
from workbench import harness, in_parallel, scratch, verdict

QUIET = ["mlflow.enabled=false", "fallback.race=false", "fallback.remember=false", "monitor.hang_seconds=5"]
TRAINING = ["train.epochs=3", "hydra.run.dir=run"]
ENDS = ("nothing", "crash", "lasting crash", "hang", "giving up", "killed supervisor")
ROWS, BATCH_SIZE = 2400, 8


def history(folder, seed):
    draw, trains, end = random.Random(seed), seed % 2 == 0, ENDS[seed // 2 % len(ENDS)]
    cwd, clock = folder / str(seed), "step" if trains else "relu"
    wrong_at = draw.randint(5, 100 if trains else 450)
    later = {clock: wrong_at + draw.randint(1, 30)}
    faults = {"metal": True, "wrong_relu": {clock: wrong_at, "times": 1 + (end == "lasting crash")}}
    faults |= {"crash": {"abort": later | {"times": 1}}, "lasting crash": {"abort": later}}.get(end, {})
    faults |= {"hang": later | {"times": 1}} if end in ("hang", "killed supervisor") else {}
    settings = [*QUIET, *(["device=gpu", "fallback.max_restarts=0"] if end == "giving up" else [])]
    predicting = [
        f"run={folder}/cpu/run",
        f"input={folder}/x.npy",
        "output=y.npy",
        f"batch_size={BATCH_SIZE}",
    ]

    def start(*more, again=False):
        job = (["resume=run"] if again else TRAINING) if trains else [*predicting, "hydra.run.dir=run"]
        return harness.start(
            cwd, *job, *more, faults=faults, program="macml-train" if trains else "macml-predict"
        )

    process, run = start(*settings), harness.Run(cwd, cwd / "run")
    if end == "killed supervisor":
        reached = "steps" if trains else "Relu"
        harness.wait_for(lambda: process.poll() is not None or run.kernel_calls[reached] >= later[clock])
        process.kill()
    run = harness.finish(process, cwd)
    if run.exit_status:
        run = harness.finish(start(*QUIET, "device=auto", "fallback.max_restarts=9", again=True), cwd)
    if run.exit_status:
        gap = np.inf
    elif trains:
        right = harness.Run(folder, folder / "cpu" / "run").summary["metrics"]
        gap = max(abs(run.summary["metrics"][name] / value - 1) for name, value in right.items())
    else:
        right = np.load(folder / "cpu" / "y.npy")
        gap = (np.linalg.norm(np.load(cwd / "y.npy") - right, axis=1) / np.linalg.norm(right, axis=1)).max()
    job, verified = "train" if trains else "predict", run.summary["verified"]
    print(f"| {seed} | {job} | {end} | {', '.join(run.faults)} | {verified} | {gap:.1e} |", flush=True)
    return verified and gap < 1e-3


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 30
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    with scratch() as folder:
        cpu = folder / "cpu"
        harness.finish(harness.start(cpu, *TRAINING, *QUIET), cpu)
        np.save(folder / "x.npy", np.random.default_rng(0).random((ROWS, 8, 8, 1), "float32"))
        harness.finish(
            harness.start(cpu, "run=run", "input=../x.npy", "output=y.npy", program="macml-predict"), cpu
        )
        print("| seed | job | after turning wrong | faults | verified | off the CPU's |\n" + "|---" * 6 + "|")
        right = in_parallel(lambda seed: history(folder, seed), range(count))
    print(f"{sum(right)} of {count} are verified, and within 0.1% of the CPU's.")
    verdict(all(right))


if __name__ == "__main__":
    main()
