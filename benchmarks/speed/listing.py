"""`macml list` on many runs, against the least that any such command must do: start, and walk the folder."""

import shutil
import subprocess

from workbench import harness

from speed.measuring import alternately, ratio, timed


def many_runs(bench, runs=2000):
    """Each run is a copy of one that has really finished."""
    one, root = bench.train("train.epochs=2", "mlflow.enabled=false").folder, bench.folder()
    for number in range(runs):
        shutil.copytree(one, root / "outputs" / str(number))
    macml = harness.command("macml")

    def listing():
        assert subprocess.check_output([macml, "list", root]).count(b" finished ") == runs

    def baseline():
        subprocess.check_output(["du", "-s", root])
        subprocess.check_output([macml, "--help"])

    figures = alternately(bench.rounds, timed(listing), timed(baseline))
    yield ratio(f"macml list on {runs:,} runs, against du -s and macml --help", *figures, "{:.2f} s", 2.0)
