"""Commands whose time is mostly start-up."""

import statistics
import subprocess
import time

from workbench import harness

from speed.measuring import PLAIN, Result, alternately, megabytes, ratio, remark, timed

TRIALS, TRIAL_SECONDS = 24, 10


def bare_run(bench):
    figures = alternately(bench.rounds, timed(bench.train), timed(lambda: bench.plain("hydra_script.py")))
    yield ratio("bare `macml-train`, start to exit", *figures, "{:.1f} s", 0.8)


def answers(bench):
    for name, argument, status, goal in (
        ("`--help`", "--help", 0, 1),
        ("a config error", "train.epoch=3", 2, 1.5),
    ):

        def answer(argument=argument, status=status):
            done = subprocess.run(
                [harness.command("macml-train"), argument], cwd=bench.root, capture_output=True
            )
            assert done.returncode == status

        yield Result(name, [timed(answer)() for _ in range(bench.rounds)], goal, shown="{:.2f} s")


def _watched(bench, program, *arguments):
    """A sweep's seconds, and how its main process grew from the first quarter to the last tenth."""
    cwd, began, sizes = bench.folder(), time.monotonic(), []
    process = harness.start(cwd, *arguments, f"seed=range({TRIALS})", "-m", program=program)
    while process.poll() is None:
        sizes.append(megabytes(process))
        time.sleep(0.25)
    assert process.returncode == 0, (cwd / "screen.txt").read_text()
    early, late = (statistics.median(sizes[int(at * len(sizes)) :][:12]) for at in (0.25, 0.9))
    remark(f"{program}: {early:.0f} MB after a quarter of the sweep, and {late:.0f} MB near its end")
    return time.monotonic() - began, late / early


def sweep(bench):
    short, long = (timed(lambda n=n: bench.plain("hydra_script.py", f"epochs={n}"))() for n in (1, 61))
    epochs = round(0.85 * TRIAL_SECONDS / ((long - short) / 60))  # The rest is tracing and logging.
    remark(f"{epochs} epochs a trial")
    ours, plain = alternately(
        bench.long_rounds,
        lambda: _watched(bench, "macml-train", f"train.epochs={epochs}"),
        lambda: _watched(bench, "python", PLAIN / "hydra_script.py", f"epochs={epochs}"),
    )
    times = ([seconds for seconds, _ in side] for side in (ours, plain))
    yield ratio(f"{TRIALS} isolated trials", *times, "{:.0f} s", 1.0)
    growth = f"{statistics.median(growth for _, growth in plain):.2f}x"
    yield Result("the sweep's memory, late over early", [growth for _, growth in ours], 1.1, baseline=growth)


def short_trials(bench):
    def ours():
        cwd = bench.folder()
        done = harness.finish(harness.start(cwd, "-m", "seed=range(16)", "train.epochs=10"), cwd)
        assert done.exit_status == 0, done.screen

    figures = alternately(bench.rounds, timed(ours), timed(lambda: bench.plain("fit_loop.py")))
    yield ratio("16 trials of an MLP on digits, start to exit", *figures, "{:.0f} s", 0.7)
