"""Ten times the rows may take at most 11x the time and, from a streamed source, 1.2x the memory."""

import contextlib
import time

import numpy as np
import pandas as pd
import psutil
from PIL import Image
from workbench import harness, scratch, verdict

ONE_EPOCH = ["train.epochs=1", "train.batch_size=256", "mlflow.enabled=false", "hydra.run.dir=run"]


def table(cwd, rows):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(chance.normal(size=(rows, 10)).round(4)).add_prefix("x")
    frame.assign(kind=chance.choice(list("abcde"), rows), y=frame.x0 > 0).to_csv(cwd / "t.csv", index=False)
    return ["data=table", "data.path=t.csv", "data.target=y"], "t.csv"


def arrays(cwd, rows):
    x = np.random.default_rng(0).random((rows, 2048), "float32")
    np.save(cwd / "x.npy", x)
    np.save(cwd / "y.npy", (x[:, 0] > 0.5).astype("int32"))
    return ["data=arrays", "data.path=x.npy", "data.labels=y.npy"], "x.npy"


def images(cwd, rows):
    chance = np.random.default_rng(0)
    for index in range(rows):
        (folder := cwd / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(chance.integers(256, size=(64, 64, 3), dtype="uint8")).save(folder / f"{index}.jpg")
    return ["data=images", "data.root=images", "data.cache_limit_gb=0", "model=mlp"], "images"


# The maker, the smaller size, and whether training streams it. Every prediction is held to the goal.
SOURCES = {
    "CSV": (table, 50_000, False),
    ".npy": (arrays, 20_000, True),
    "image folder": (images, 2_000, True),
}


def measured(cwd, program, *arguments):
    """The command's seconds, and its worker's peak resident megabytes."""
    began, peak = time.monotonic(), 0
    process = harness.start(cwd, *arguments, program=program)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max([peak, *(child.memory_info().rss for child in psutil.Process(process.pid).children())])
        time.sleep(0.05)
    assert process.returncode == 0, (cwd / "screen.txt").read_text()
    return np.array([time.monotonic() - began, peak / 2**20])


def train_and_predict(make, rows):
    with scratch() as cwd:
        overrides, source = make(cwd, rows)
        training = measured(cwd, "macml-train", *overrides, *ONE_EPOCH)
        return training, measured(cwd, "macml-predict", "run=run", f"input={source}", "output=out.csv")


def main():
    met = True
    for name, (make, rows, streamed) in SOURCES.items():
        sizes = zip(train_and_predict(make, rows), train_and_predict(make, 10 * rows), strict=True)
        for job, (small, large) in zip(("train", "predict"), sizes, strict=True):
            seconds, memory = large / small
            print(
                f"{name}, {rows:,} to {10 * rows:,} rows, {job}: {small[0]:.0f} to {large[0]:.0f} s ({seconds:.2f}x), "
                f"{small[1]:.0f} to {large[1]:.0f} MB ({memory:.2f}x)",
                flush=True,
            )
            met &= seconds <= 11 and (memory <= 1.2 or not (streamed or job == "predict"))
    verdict(met)


if __name__ == "__main__":
    main()
