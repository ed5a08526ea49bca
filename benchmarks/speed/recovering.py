"""What a crash costs. Each is a SIGABRT from outside."""

import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
from workbench import harness

from speed.measuring import Result, alternately, ratio, remark

RUN_SECONDS, BETWEEN_CRASHES = 600, 120
# As on a real GPU, a step leaves the CPU mostly idle.
WAITING_GPU = {"metal": True, "delay": {"amount": 5}}
ON_THE_GPU = ["train.jit_compile=false", "fallback.race=false", "fallback.remember=false"]


def _abort(supervisor):
    harness.workers_of(supervisor)[0].send_signal(signal.SIGABRT)


def _is_idle(process):
    try:
        return process.cpu_percent(interval=1.0) == 0
    except psutil.NoSuchProcess:
        return False


def _crash_to_next_step(bench):
    cwd = bench.folder()
    supervisor, run = (
        harness.start(cwd, "hydra.run.dir=run", "train.epochs=100000"),
        harness.Run(cwd, cwd / "run"),
    )
    harness.wait_for(lambda: any(map(_is_idle, harness.workers_of(supervisor)[1:])) or time.sleep(1))
    crashed = time.time()
    _abort(supervisor)
    time.sleep(5)  # Reading the events all the while would take a core from the restart.
    again = harness.wait_for(lambda: run.events("AttemptStarted")[1:])[0]["time"]
    steps = harness.wait_for(
        lambda: [report for report in run.events("StepsEnded") if report["time"] > again]
    )
    supervisor.terminate()
    harness.finish(supervisor, cwd)
    return steps[0]["time"] - crashed


def restart(bench):
    def script_again():
        began = time.time()
        return bench.plain("hydra_script.py", "until_first_step=true")["first_step"] - began

    # A script that starts again finds its store made.
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{bench.folder()}/mlflow.db"
    try:
        script_again()
        figures = alternately(bench.rounds, lambda: _crash_to_next_step(bench), script_again)
    finally:
        del os.environ["MLFLOW_TRACKING_URI"]
    yield ratio("a crash to the next step", *figures, "{:.1f} s", 0.3)


def _whole_run(cwd, epochs, crashes):
    began = time.monotonic()
    supervisor = harness.start(
        cwd, "hydra.run.dir=run", *ON_THE_GPU, f"train.epochs={epochs}", faults=WAITING_GPU
    )
    for number in range(crashes):
        time.sleep(max(0.0, began + (number + 0.5) * BETWEEN_CRASHES - time.monotonic()))
        _abort(supervisor)
    supervisor.wait()
    seconds, run = time.monotonic() - began, harness.finish(supervisor, cwd)
    assert (run.exit_status, run.faults, run.final_plan[0]) == (0, ["native_crash"] * crashes, "gpu"), (
        run.screen
    )
    remark(f"{crashes} crashes cost {run.summary['seconds_lost']} s by the run's own count")
    return seconds, sum(check["seconds"] for check in run.events("ParityChecked")) / seconds


def long_run(bench):
    ends = [
        epoch["time"]
        for epoch in bench.train(*ON_THE_GPU, "train.epochs=4", faults=WAITING_GPU).events("EpochEnded")
    ]
    epochs = round((RUN_SECONDS - 10) / statistics.median(b - a for a, b in pairwise(ends)))
    pairs = []
    for _ in range(bench.long_rounds):
        # Side by side, since both mostly wait.
        with ThreadPoolExecutor(2) as pool:
            pairs.append(
                list(
                    pool.map(
                        _whole_run,
                        (bench.folder(), bench.folder()),
                        [epochs] * 2,
                        (RUN_SECONDS // BETWEEN_CRASHES, 0),
                    )
                )
            )
    crashed, unbroken = ([pair[side][0] for pair in pairs] for side in (0, 1))
    yield ratio("ten minutes, with a crash every two", crashed, unbroken, "{:.0f} s", 1.10)
    yield Result(
        "the checks' share of the unbroken run", [pair[1][1] for pair in pairs], 0.01, shown="{:.2%}"
    )
