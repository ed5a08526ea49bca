"""Steps a second, and the time that we spend between steps."""

from functools import partial

from speed.measuring import Result, alternately, ratio

TRAINING_ONLY = ["data.validation=0", "train.score_test=false"]
RESNET_STEPS = 12


def _rate(ends, each):
    """The first epoch, which traces, is left out."""
    return each * (len(ends) - 1) / (ends[-1] - ends[0])


def _ours(bench, each, *overrides):
    run = bench.train(*TRAINING_ONLY, *overrides)
    return _rate([epoch["time"] for epoch in run.events("EpochEnded")], each)


def _plain(bench, each, *arguments):
    return _rate(bench.plain("fit.py", *arguments)["ends"], each)


def _resnet_job(bench, steps):
    return [
        "+experiment=resnet_cifar",
        *bench.cifar,
        f"data.limit={128 * steps}",
        "optimizer.learning_rate=0.02",
    ]


def resnet(bench):
    images = 128 * RESNET_STEPS
    plain = partial(_plain, bench, images, "resnet", 2, bench.arrays(images, (32, 32, 3)))
    ours, installed, switched = alternately(
        bench.rounds,
        partial(_ours, bench, images, *_resnet_job(bench, RESNET_STEPS), "train.epochs=2"),
        plain,
        partial(plain, "TF_ENABLE_ONEDNN_OPTS=1"),
    )
    for name, baseline, goal in (("as installed", installed, 2.2), ("with oneDNN", switched, 1.2)):
        yield ratio(
            f"ResNet-20, against Keras {name}", ours, baseline, "{:.0f} images/s", goal, at_least=True
        )


def small_models(bench):
    for name, shape, steps, goal in (("mlp", (64,), 1500, 3), ("lstm", (24, 4), 400, 2)):
        path = bench.arrays(32 * steps, shape)
        figures = alternately(
            bench.rounds,
            partial(
                _ours, bench, steps, "data=arrays", f"data.path={path}", f"model={name}", "train.epochs=4"
            ),
            partial(_plain, bench, steps, name, 3, path),
        )
        yield ratio(f"a small {name.upper()}", *figures, "{:,.0f} steps/s", goal, at_least=True)


def _share_between_steps(run):
    """All the time that is not inside a step, as a share of the steps' own. Checkpoints lie within it."""
    first, *reports = run.events("StepsEnded")
    in_steps = sum(report["seconds"] for report in reports)
    share = (reports[-1]["time"] - first["time"]) / in_steps - 1
    return share, in_steps / sum(report["count"] for report in reports)


def overhead(bench):
    mlp = ["data=arrays", f"data.path={bench.arrays(32 * 6000, (16,))}", "model=mlp"]
    jobs = {
        "ResNet-20": (_resnet_job(bench, 60), 0.005),
        "an MLP in bursts": ([*mlp, "model.units=256"], 0.03),
        "an MLP in Keras's loop": ([*mlp, "model.units=64", "train.steps_per_execution=1"], 0.03),
        "an MLP on the GPU": ([*mlp, "model.units=256", "fallback.race=false"], 0.02),
    }
    for name, (job, goal) in jobs.items():
        faults = {"metal": True} if "GPU" in name else None
        runs = [
            bench.train(*job, *TRAINING_ONLY, "train.epochs=1", faults=faults) for _ in range(bench.rounds)
        ]
        shares, steps = zip(*map(_share_between_steps, runs), strict=True)
        step = f"{1000 * sorted(steps)[len(steps) // 2]:.3g} ms a step"
        yield Result(f"time between steps: {name}", shares, goal, shown="{:.2%}", baseline=step)
