"""Time to an accuracy on CIFAR-10."""

import time

from workbench import harness

from speed.measuring import Result, ratio, remark

TARGET, FINAL, GOAL = 0.85, 0.88, 0.5


def _curve(bench, experiment, enough):
    """The seconds and the held-out accuracy at each epoch's end, until the run ends or `enough` says so."""
    cwd, began = bench.folder(), time.time()
    process = harness.start(cwd, f"+experiment={experiment}", *bench.cifar, "hydra.run.dir=run")

    def so_far():
        epochs = harness.Run(cwd, cwd / "run").events("EpochEnded")
        return [(epoch["time"] - began, epoch["metrics"]["val_accuracy"]) for epoch in epochs]

    while process.poll() is None and not enough(time.time() - began, so_far()):
        time.sleep(1)
    seconds = time.time() - began
    process.terminate()
    run = harness.finish(process, cwd)
    assert run.exit_status in (0, 143), run.screen
    remark(f"{experiment}: " + ", ".join(f"{accuracy:.3f} at {at:.0f} s" for at, accuracy in so_far()))
    return so_far(), seconds


def _reached(curve):
    return next((seconds for seconds, accuracy in curve if accuracy >= TARGET), None)


def cifar_fast(bench):
    bench.train(
        "+experiment=cifar_fast",
        *bench.cifar,
        "data.limit=128",
        "data.validation=0",
        "train.epochs=1",
        "train.score_test=false",
    )  # Decodes the images.
    ours, theirs, finals, cut_short = [], [], [], False
    for _ in range(bench.long_rounds):
        curve, _ = _curve(bench, "cifar_fast", lambda seconds, curve: False)
        ours.append(_reached(curve) or float("inf"))
        finals.append(curve[:12][-1][1])
        # Past this the goal is met, however long the baseline would still take.
        limit = curve[-1][0] / GOAL if _reached(curve) is None else ours[-1] / GOAL
        curve, seconds = _curve(
            bench, "resnet_cifar", lambda seconds, curve, limit=limit: _reached(curve) or seconds > limit
        )
        theirs.append(_reached(curve) or seconds)
        cut_short |= _reached(curve) is None
    bound = ", a bound: the baseline was stopped short of it" * cut_short
    yield ratio(f"`cifar_fast` to {TARGET}{bound}", ours, theirs, "{:,.0f} s", GOAL)
    yield Result("`cifar_fast`, final accuracy", finals, FINAL, at_least=True, shown="{:.3f}")
