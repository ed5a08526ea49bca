"""What the checks cost, on the device with Metal's kernels."""

from workbench import harness

from speed.measuring import PLAIN, Result, alternately, ratio, timed

METAL = {"metal": True}
QUIET = ["mlflow.enabled=false", "fallback.race=false"]
OFF = "fallback.parity=false"


def share_of_a_long_run(bench):
    run = bench.train(*QUIET, "train.epochs=400", faults=METAL)
    checks, steps = run.events("ParityChecked"), run.events("StepsEnded")
    # From the end of the first epoch, which prepares the checks' graphs once for a run of any length.
    began = run.events("EpochEnded")[0]["time"]
    spent, lasted = sum(one["seconds"] for one in checks if one["time"] > began), steps[-1]["time"] - began
    row = f"checks in the foreground, at most {run.summary['longest_stretch']} steps apart"
    yield Result(row, [spent / lasted], 0.03, False, "{:.1%}", f"{spent:.1f} s", f"{lasted:.0f} s")


def eager_loop(bench):
    def seconds(*settings):
        run, printed = harness.macml_run(
            bench.folder(), PLAIN / "tape_loop.py", settings=[*QUIET, *settings], faults=METAL
        )
        assert (run.faults, run.summary["verified"]) == ([], not settings), run.screen
        return float(printed)

    yield ratio(
        "an eager tape loop", *alternately(bench.rounds, seconds, lambda: seconds(OFF)), "{:.1f} s", 1.2
    )


def long_prediction(bench):
    import numpy as np

    model, cwd = bench.train(*QUIET, "model=cnn", "train.epochs=1").folder, bench.folder()
    np.save(cwd / "x.npy", np.random.default_rng(0).random((128 * 3000, 8, 8, 1), "float32"))

    def predict(*settings):
        line = (
            f"run={model}",
            f"input={cwd / 'x.npy'}",
            "output=y.npy",
            "batch_size=128",
            "fallback.race=false",
        )
        folder = bench.folder()
        process = harness.start(
            folder, *line, *settings, "hydra.run.dir=run", faults=METAL, program="macml-predict"
        )
        run = harness.finish(process, folder)
        assert (run.faults, run.summary["verified"]) == ([], not settings), run.screen

    figures = alternately(bench.rounds, timed(predict), timed(lambda: predict(OFF)))
    yield ratio("a prediction of 3,000 batches of 128, start to exit", *figures, "{:.1f} s", 1.1)
