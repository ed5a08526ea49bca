"""Small files in the real formats, and short ways from overrides to a config or a model."""

import gzip
import io
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from macml.runner.data.source import Request
from macml.runner.jobs.composition import compose, open_hydra, tidy
from macml.runner.jobs.config_job import job_from_config

CASES = Path(__file__).parent / "tabular" / "cases"
REQUEST = Request(batch_size=8, seed=0)


def config_of(*overrides):
    with open_hydra() as hydra:
        config = compose(hydra, "config", tidy(list(overrides)))
        return job_from_config(config, config.hydra.runtime.choices).arguments


def assembled(*overrides):
    from macml.runner.worker.training.assembly.assembling import assemble

    return assemble(config_of(*overrides))


def step(assembly, epochs=1, batches=1):
    """Train, check that a weight moved, and return the last logs."""
    model = assembly.model
    before = [np.array(weight) for weight in model.trainable_weights]
    history = model.fit(
        assembly.train.dataset(0).take(batches), epochs=epochs, verbose=0, shuffle=False
    ).history
    assert any((old != np.array(new)).any() for old, new in zip(before, model.trainable_weights, strict=True))
    logs = {name: values[-1] for name, values in history.items()}
    assert all(np.isfinite(value).all() for value in logs.values())
    return logs


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write_images(root, classes=("cat", "dog"), each=6, side=16):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index, pixels in enumerate(noise(each, side, side, 3, seed=label)):
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def cifar_records(count, classes, seed=0):
    labels = (np.arange(count) % classes).astype(np.uint8)[:, None]
    coarse = [labels // 5] if classes == 100 else []
    return np.concatenate([*coarse, labels, noise(count, 3072, seed=seed)], axis=1)


def write_cifar(root, classes=10):
    if classes == 10:
        folder, names = "cifar-10-batches-bin", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    else:
        folder, names = "cifar-100-binary", ["train", "test"]
    files = {
        f"{folder}/{name}.bin": cifar_records(10, classes, seed).tobytes() for seed, name in enumerate(names)
    }
    meta = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
    files[f"{folder}/{meta}"] = "\n".join(f"thing{label}" for label in range(classes)).encode()
    return write_tar(root / f"cifar-{classes}-binary.tar.gz", files)


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes()))


def write_mnist(root):
    for part, count in (("train", 30), ("t10k", 10)):
        write_idx(root / f"{part}-images-idx3-ubyte.gz", noise(count, 28, 28))
        write_idx(root / f"{part}-labels-idx1-ubyte.gz", (np.arange(count) % 10).astype(np.uint8))
    return root


def house_rows(count=40):
    towns = ["Köln", "Zürich", "Paris"]
    rows = [["id", "area", "town", "garden", "sold", "price"]]
    for n in range(count):
        area = "" if n == 7 else f"{40 + n * 7 % 90}.25"
        garden = "true" if n % 2 else "false"
        rows.append(
            [str(n), area, towns[n % 3], garden, f"2024-03-{n % 28 + 1:02}", f"{1000 + n * 7 % 90 * 31}.5"]
        )
    return rows


def write_table(path, rows, delimiter=",", encoding="utf-8"):
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), encoding=encoding)
    return path


def write_series(path, stations=3, length=60):
    rows = [
        [t, f"s{s}", 100 * s + t, round(np.sin(t / 4 + s), 4)] for t in range(length) for s in range(stations)
    ]
    return write_table(path, [["t", "station", "level", "flow"], *rows])


def write_reviews(path, count=40):
    rows = [
        [f"the film was {'great' if n % 2 else 'dull'} word{n}", "good" if n % 2 else "bad"]
        for n in range(count)
    ]
    return write_table(path, [["review", "verdict"], *rows])
