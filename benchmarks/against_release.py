"""The time from start to exit, against another checkout: for a bare `macml-train`, and on a table of many rows.

    python benchmarks/against_release.py OTHER/.venv/bin/macml-train bare [ROUNDS]
    python benchmarks/against_release.py OTHER/.venv/bin/macml-train table [ROUNDS] [ROWS]

The two take turns, each in a new project. The goal is 5% for the bare run, and 10% or 30 s for the table.
"""

import statistics
import subprocess
import sys
import time

import numpy as np
import pandas as pd
from workbench import harness, scratch, verdict


def table_job(path, rows):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(chance.normal(size=(rows, 12)).round(4)).add_prefix("x")
    frame["town"] = chance.choice([f"town{n}" for n in range(30)], rows)
    frame["y"] = (frame["x0"] * frame["x1"] + frame["x2"] + chance.normal(size=rows)).round(4)
    frame.to_csv(path, index=False)
    return ["data=table", f"data.path={path}", "data.target=y", "train.epochs=1"]


def seconds(program, job, cwd):
    cwd.mkdir()
    began = time.monotonic()
    subprocess.run([program, *job], cwd=cwd, check=True, capture_output=True)
    return time.monotonic() - began


def main(other, case, rounds=3, rows=500_000):
    programs = {"other": other, "this": harness.command("macml-train")}
    times = {name: [] for name in programs}
    with scratch() as folder:
        job = table_job(folder / "t.csv", int(rows)) if case == "table" else []
        for turn in range(int(rounds)):
            for name, program in programs.items():
                times[name].append(seconds(program, job, folder / f"{name}-{turn}"))
    before, now = map(statistics.median, times.values())
    print(f"{case}: {before:.1f} s there and {now:.1f} s here, {now / before - 1:+.1%}")
    verdict(now - before <= (max(0.1 * before, 30) if case == "table" else 0.05 * before))


if __name__ == "__main__":
    main(*sys.argv[1:])
