"""The time to read a long table beside pandas.read_csv, and the memory that a table of many labels needs.

python benchmarks/table_reading.py [--rows 1000000] [--label-rows 200000]
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import psutil
from workbench import scratch, verdict

from macml.configs.data_types import Table
from macml.runner.data import table
from macml.runner.data.source import Request
from macml.runner.data.tabular import labelled_table


def write_long(path, rows, seed):
    chance = np.random.default_rng(seed)
    columns = {f"x{n}": chance.normal(50, 20, rows).round(3) for n in range(5)}
    columns["count"] = chance.integers(0, 1000, rows)
    columns |= {name: chance.choice([f"{name} {n}" for n in range(8)], rows) for name in ("town", "shop")}
    columns["day"] = (np.datetime64("2020-01-01") + chance.integers(0, 1500, rows)).astype(str)
    pd.DataFrame(columns | {"y": chance.normal(size=rows).round(4)}).to_csv(path, index=False)


def write_labels(path, rows):
    chance, names = np.random.default_rng(0), [f"label{n}" for n in range(5000)]
    columns = {f"c{n}": chance.choice(names, rows) for n in range(10)}
    pd.DataFrame(columns | {"y": chance.normal(size=rows).round(4)}).to_csv(path, index=False)


def load(path, **keys):
    with contextlib.redirect_stderr(io.StringIO()):
        return table.load(Table(path=str(path), target="y", **keys), Request(32, 0))


def read(path):
    """From the file's bytes to a column of values for each, as read_csv gives. It includes storing them."""
    with contextlib.redirect_stderr(io.StringIO()):
        return labelled_table.read(Table(path=str(path), target="y"))


def cpu_seconds(function, path):
    began = time.process_time()
    function(path)
    return time.process_time() - began


def peak_megabytes(path, format):
    """What loading adds to a process. Format 1 holds the whole one-hot matrix."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    load(path, format=format)
    done.set()
    watcher.join()
    return (max(seen) - seen[0]) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--label-rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch() as folder:
        rounds, path = [], folder / "long.csv"
        for seed in range(options.rounds):
            write_long(path, options.rows, seed)
            seconds = [cpu_seconds(function, path) for function in (pd.read_csv, read, read)]
            path.touch()
            rounds.append([*seconds, cpu_seconds(load, path)])
        plain, first, again, loaded = map(statistics.median, zip(*rounds, strict=True))
        print(f"{options.rows:,} rows of ten columns, in seconds of CPU: pandas.read_csv {plain:.2f}")
        print(f"  read:                    {first:.2f} ({first / plain:.1f}x)")
        print(f"  the same on a restart:   {again:.2f} ({again / plain:.1f}x)")
        print(f"  read, split and encoded: {loaded:.2f} ({loaded / plain:.1f}x)")
        write_labels(folder / "labels.csv", options.label_rows)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
            now = one.submit(peak_megabytes, folder / "labels.csv", 2).result()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            whole = other.submit(peak_megabytes, folder / "labels.csv", 1).result()
        print(f"{options.label_rows:,} rows of ten columns of 5,000 labels: {now:.0f} MB")
        print(f"  with the whole one-hot matrix: {whole:.0f} MB ({now / whole:.2f}x)")
    verdict(first <= 2.5 * plain and now <= whole / 4)


if __name__ == "__main__":
    main()
