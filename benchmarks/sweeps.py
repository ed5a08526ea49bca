"""A 24-trial grid on a failing GPU must finish all that can; 100 tiny trials must not grow the supervisor."""

import argparse
import time
from functools import partial

import psutil
from workbench import harness, scratch, verdict

WITH_SCRIPTED_WORKERS = """
import os, scripted_worker
from macml.runner.cli import train
from macml.runner.supervisor import process
process._START, os.environ["SCRIPT"] = scripted_worker.START, "steps(50); export()"
train.main()
"""


def hostile_grid(cwd):
    """The last width is invalid. Every unfused update raises, and a few workers abort in mid-run."""
    widths = ",".join(map(str, [*range(8, 31), -1]))
    job = [
        *harness.custom("aborts_at_random"),
        f"model.units={widths}",
        "train.epochs=3",
        "train.jit_compile=false",
    ]
    run = harness.finish(
        harness.start(cwd, "-m", "hydra.sweep.dir=run", *job, faults={"unfused_error": True}), cwd
    )
    rows = harness.results(run.folder)
    faults = [kind for row in rows for kind in row["faults"].split()]
    finished, on_gpu = (
        sum(row[key] == value for row in rows) for key, value in (("status", "finished"), ("device", "gpu"))
    )
    print(run.screen)
    print(f"exit status {run.exit_status}, {finished} finished, {on_gpu} on the GPU")
    print({kind: faults.count(kind) for kind in dict.fromkeys(faults)})
    paid_once = faults.count("optimizer") == 1 and "native_crash" in faults
    return (run.exit_status, finished, faults.count("user_error")) == (1, 23, 1) and paid_once


def tiny_trials(cwd, scripted=False):
    """Scripted workers spare each trial the import of TensorFlow. The supervisor does all that it otherwise does."""
    tiny = ["-m", "hydra.sweep.dir=run", "seed=range(100)", "train.epochs=1", "data.limit=32", "device=cpu"]
    program = {"program": "python"} if scripted else {}
    process, sizes = harness.start(cwd, *["-c", WITH_SCRIPTED_WORKERS] * scripted, *tiny, **program), {}
    while process.poll() is None:
        sizes.setdefault(
            len(list(cwd.glob("run/*/report.html"))), psutil.Process(process.pid).memory_info().rss / 2**20
        )
        time.sleep(0.2)
    print("The supervisor's MB, by trials done:", {done: round(sizes[done]) for done in (10, 25, 50, 75, 99)})
    print((cwd / "screen.txt").read_text()[-600:])
    return process.returncode == 0 and sizes[99] < 1.1 * sizes[10]


if __name__ == "__main__":
    benchmarks = {
        "grid": hostile_grid,
        "memory": tiny_trials,
        "scripted": partial(tiny_trials, scripted=True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks, action="append")
    with scratch() as folder:
        met = [benchmarks[name](folder / name) for name in parser.parse_args().only or ["grid", "memory"]]
    verdict(all(met))
