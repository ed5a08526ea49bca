import argparse
from pathlib import Path

from workbench import scratch, verdict

from speed import (
    checking,
    counting,
    engines,
    learning,
    listing,
    predicting,
    recovering,
    scripting,
    starting,
    stepping,
    supervising,
)
from speed.measuring import Bench

ROWS = {
    "overhead": stepping.overhead,
    "resnet": stepping.resnet,
    "small": stepping.small_models,
    "counts": counting.main_rows,
    "shipped_counts": counting.shipped,
    "masked": counting.masked,
    "checks": checking.share_of_a_long_run,
    "eager": checking.eager_loop,
    "checked_prediction": checking.long_prediction,
    "mlx": engines.through_the_child,
    "cifar_fast": learning.cifar_fast,
    "startup": starting.bare_run,
    "restart": recovering.restart,
    "crashes": recovering.long_run,
    "script": scripting.start_to_exit,
    "short_script": scripting.short_on_the_gpu,
    "script_crash": scripting.going_on,
    "script_files": scripting.beside_many_images,
    "script_inputs": scripting.unchanged_images,
    "sweep": starting.sweep,
    "short_trials": starting.short_trials,
    "own_trials": starting.short_trials_of_own_code,
    "limit": starting.limited_images,
    "predictor": predicting.small_batches,
    "list": listing.many_runs,
    "help": starting.answers,
    "supervisor": supervising.a_million_steps,
}

parser = argparse.ArgumentParser("make bench ARGS=", description="Prints the table of docs/performance.md.")
parser.add_argument("--only", choices=ROWS, nargs="+", default=list(ROWS))
parser.add_argument("--rounds", type=int, default=5, help="for the rows that take a minute or less")
parser.add_argument("--long-rounds", type=int, default=1, help="for cifar_fast, crashes and sweep")
parser.add_argument("--cifar", type=Path, help="data.root for CIFAR-10, which is otherwise downloaded")
flags = parser.parse_args()

print("| row | ours | baseline | median (least to most) | goal | |\n" + "|---" * 6 + "|", flush=True)
met = []
with scratch() as folder:
    bench = Bench(folder, flags.rounds, flags.long_rounds, flags.cifar and flags.cifar.resolve())
    for name in flags.only:
        for result in ROWS[name](bench):
            print(result, flush=True)
            met.append(result.is_met)
verdict(all(met))
