"""Kill the first run of a new project at seeded moments from its launch to its exit.

Each time, a resume must then finish, or a new run if the folder had not appeared yet, and MLflow must show it.

    python benchmarks/first_run.py [KILLS]
"""

import contextlib
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time

from workbench import harness, in_parallel, scratch, verdict

JOB = ("train.epochs=1", "device=cpu", "data.limit=200")


def statuses(cwd):
    """Straight from the store, which spares an import of MLflow for each kill."""
    if not (cwd / "mlflow.db").exists():
        return {}
    with contextlib.closing(sqlite3.connect(cwd / "mlflow.db")) as store:
        scored = "SELECT run_uuid FROM latest_metrics WHERE key = 'val_loss'"
        return dict(store.execute(f"SELECT run_uuid, status FROM runs WHERE run_uuid IN ({scored})"))


def unbroken(cwd):
    began = time.monotonic()
    run = harness.train(cwd, *JOB)
    assert run.exit_status == 0, run.screen
    return time.monotonic() - began, run.weights_digest


def kill_and_go_on(cwd, seconds, right_weights):
    began = time.monotonic()
    first = harness.start(cwd, "hydra.run.dir=run", *JOB, start_new_session=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        first.wait(seconds)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(first.pid, signal.SIGKILL)
    if first.wait() == 0:  # This run was quicker than the timed one, so try again a little before its end.
        return kill_and_go_on(cwd.with_name(f"{cwd.name}+"), 0.95 * (time.monotonic() - began), right_weights)
    has_folder, has_store = (cwd / "run").exists(), (cwd / "mlflow.db").exists()
    run = harness.resume(cwd) if has_folder else harness.train(cwd, *JOB)
    is_right = (
        run.exit_status == 0
        and run.weights_digest == right_weights
        and statuses(cwd) == {run.summary["mlflow_run_id"]: "FINISHED"}
    )
    found = f"folder {has_folder!s:5}  store {has_store!s:5}"
    print(f"{seconds:5.1f} s  {found}  {'right' if is_right else 'WRONG: ' + run.screen}", flush=True)
    return is_right


def main(kills):
    draw = random.Random(0)
    with scratch() as folder:
        # Side by side, as the killed runs will be.
        whole, right_weights = min(in_parallel(unbroken, [folder / "whole-0", folder / "whole-1"]))
        moments = [whole * (number + draw.random()) / kills for number in range(kills)]
        ends = in_parallel(lambda at: kill_and_go_on(folder / f"{at:.4f}", at, right_weights), moments)
    right = sum(ends)
    print(
        f"After {right} of {kills} kills the run finished with an unbroken one's weights, and MLflow shows it."
    )
    verdict(right == kills)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
