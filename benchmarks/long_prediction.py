"""Predicting 2,000,000 rows of a CSV file may take at most 1.15x the memory of 200,000.

python benchmarks/long_prediction.py [--rows 200000]
"""

import argparse

from scaling import ONE_EPOCH, measured, table
from workbench import scratch, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows, peaks = parser.parse_args().rows, []
    with scratch() as cwd:
        measured(cwd, "macml-train", *table(cwd, 2000)[0], *ONE_EPOCH)
        for count in (rows, 10 * rows):
            source = table(cwd, count)[1]
            keys = ["run=run", f"input={source}", f"output={count}.csv", "batch_size=1024"]
            seconds, megabytes = measured(cwd, "macml-predict", *keys)
            print(f"{count:,} rows: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)
            peaks.append(megabytes)
    print(f"{peaks[1] / peaks[0]:.2f}x")
    verdict(peaks[1] <= 1.15 * peaks[0])


if __name__ == "__main__":
    main()
