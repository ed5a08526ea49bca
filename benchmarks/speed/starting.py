"""Commands whose time is mostly start-up."""

import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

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


def short_trials(bench, *model, named="an MLP"):
    def ours():
        cwd = bench.folder()
        done = harness.finish(harness.start(cwd, "-m", "seed=range(16)", "train.epochs=10", *model), cwd)
        assert done.exit_status == 0, done.screen

    figures = alternately(bench.rounds, timed(ours), timed(lambda: bench.plain("fit_loop.py", *model)))
    yield ratio(f"16 trials of {named} on digits, start to exit", *figures, "{:.0f} s", 0.7)


def short_trials_of_own_code(bench):
    yield from short_trials(bench, *harness.custom("own_mlp"), named="the user's own MLP")


def limited_images(bench):
    """Needs `--cifar` to be a folder of images, as `train/CLASS/FILE` and `test/CLASS/FILE`."""
    if bench.cifar_root is None or not (bench.cifar_root / "train").is_dir():
        remark("`limit` is left out: it needs --cifar with CIFAR-10 as folders of images.")
        return
    small = bench.folder()
    for part, each in (("train", 80), ("test", 20)):
        for folder in (bench.cifar_root / part).iterdir():
            (small / part / folder.name).mkdir(parents=True)
            for image in sorted(folder.iterdir())[:each]:
                shutil.copy(image, small / part / folder.name)

    def to_first_step(root):
        shutil.rmtree(Path(os.environ["MACML_HOME"], "images"), ignore_errors=True)
        cwd, began = bench.folder(), time.time()
        job = "+experiment=resnet_cifar", "data.limit=512", f"data.root={root}", "hydra.run.dir=run"
        process = harness.start(cwd, *job)
        first = harness.wait_for(lambda: harness.Run(cwd, cwd / "run").events("StepsEnded"))[0]
        process.terminate()
        harness.finish(process, cwd)
        return first["time"] - began

    figures = alternately(bench.rounds, lambda: to_first_step(bench.cifar_root), lambda: to_first_step(small))
    yield ratio("512 of 60,000 images and of 1,000, to the first step", *figures, "{:.1f} s", 1.2)
