"""Three grids of 27 candidates on real data, each run whole and then with sweep.prune=true.

    python benchmarks/pruning.py POLLUTION.csv [--only mlp|cnn|lstm] [--keep FOLDER]

The file is UCI's Beijing PM2.5. The CNN needs Fashion-MNIST.
"""

import argparse
import statistics
import time
from pathlib import Path

from workbench import harness, scratch, verdict

from macml.runner.records.ranking import Ranking
from macml.runner.records.sweep_folder import stored_sweep, summaries

RATES = "optimizer.learning_rate=3e-4,2e-3,1e-2"
SIDE_BY_SIDE = "hydra/launcher=joblib hydra.launcher.n_jobs=2"
GRIDS = {
    # On so few rows the best candidates change places from seed to seed, and only repeats can show a tie.
    "mlp": "model.units=32,128,256 model.dropout=0,0.2,0.5 train.epochs=27 train.keep=best "
    f"sweep.repeats=3 {SIDE_BY_SIDE}",
    "cnn": "data=fashion_mnist data.limit=4000 data.validation=0.02 model.filters=[4,8],[8,16],[16,32] "
    "model.dropout=0.1,0.3,0.5 train.epochs=18 train.keep=best",
    "lstm": "+experiment=lstm_grid data.target=pm2.5 data.group=year data.drop=[No] data.folds=2 data.limit=8000 "
    "model.units=8,16,32 model.dropout=0,0.2,0.4 model.layers=1 train.epochs=18",
}
LONG_TRIAL_SECONDS = 20


def swept(cwd, keys):
    """The ranking, the steps made, and the seconds from launch to exit."""
    began = time.monotonic()
    process = harness.start(cwd, "-m", "hydra.sweep.dir=run", "device=cpu", RATES, *keys)
    assert process.wait() == 0, (cwd / "screen.txt").read_text()
    seconds, sweep = time.monotonic() - began, stored_sweep(cwd / "run")
    trials = [harness.Run(cwd, cwd / "run" / trial.folder) for trial in sweep.trials]
    steps = sum(report["count"] for trial in trials for report in trial.events("StepsEnded"))
    return Ranking(sweep, summaries(cwd / "run", sweep)), steps, seconds


def compare(name, folder, pollution):
    keys = GRIDS[name].split() + [f"data.path={pollution}"] * (name == "lstm")
    pruned, steps, seconds = swept(folder / name / "pruned", [*keys, "sweep.prune=true"])
    whole, all_steps, all_seconds = swept(folder / name / "whole", keys)
    winner = next(candidate for candidate in whole.candidates if candidate.name == pruned.best.name)
    assert winner.scores == pruned.best.scores, "A survivor must end as it does unpruned."
    behind, is_tied = winner.mean / whole.best.mean - 1, winner in whole.tied_with_best()
    each = all_seconds / len(whole.sweep.trials) * (2 if SIDE_BY_SIDE in GRIDS[name] else 1)
    print(
        f"{name}: {steps / all_steps:.2f} of the steps, {seconds / all_seconds:.2f} of the time "
        f"({seconds:.0f} s against {all_seconds:.0f} s, or {each:.0f} s a trial). "
        f"The winner is number {whole.candidates.index(winner) + 1} of {len(whole.candidates)}, "
        f"{behind:.1%} behind the best{', and tied with it' * is_tied}. "
        f"The median is {statistics.median(one.mean for one in whole.candidates) / whole.best.mean - 1:.1%} behind.",
        flush=True,
    )
    is_quick = each < LONG_TRIAL_SECONDS or seconds <= all_seconds / 2
    return steps <= all_steps / 3 and is_quick and (behind <= 0.05 or is_tied)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pollution", type=Path)
    parser.add_argument("--only", choices=GRIDS, action="append")
    parser.add_argument("--keep", type=Path, help="where to leave the sweeps, to look at them")
    flags = parser.parse_args()
    with scratch() as folder:
        met = [compare(name, flags.keep or folder, flags.pollution.resolve()) for name in flags.only or GRIDS]
    verdict(all(met))
