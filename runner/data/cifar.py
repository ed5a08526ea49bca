"""CIFAR-10 and CIFAR-100: the official archives, packed or not, or a folder of images."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from macml.configs.data_types import Published
from macml.runner.data import images
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.array_files import as_column
from macml.runner.data.disk.class_folders import subfolders
from macml.runner.data.disk.download import fetch
from macml.runner.data.disk.image_files import listing_key
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.errors import BadInput
from macml.runner.records.files import cache_home, replacing

URL = "https://www.cs.toronto.edu/~kriz"


@dataclass(frozen=True)
class CifarEdition:
    """The file names, checksum and layout of CIFAR-10 or CIFAR-100."""

    classes: int
    sha256: str
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int


EDITIONS = {
    "cifar10": CifarEdition(
        10,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        "batches.meta.txt",
        label_bytes=1,
    ),
    "cifar100": CifarEdition(
        100,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ("train",),
        "test",
        "fine_label_names.txt",
        label_bytes=2,
    ),
}


def load(config: Published, request: Request) -> Data:
    """Load CIFAR-10 or CIFAR-100, and split it into batches."""
    return images.as_data(config.name, read(config), config, request)


def read(config: Published) -> images.Pictures:
    """Return CIFAR's images from `data.root`, which holds the official files or class folders, or else download them."""
    if config.name not in EDITIONS:
        raise BadInput(f"data.name must be cifar10 or cifar100 here, not {config.name}.")
    edition = EDITIONS[config.name]
    stem = f"cifar-{edition.classes}"
    url = f"{(config.url or URL).rstrip('/')}/{stem}-binary.tar.gz"
    root = Path(config.root) if config.root else fetch(url, f"sha256:{edition.sha256}")
    top = unpack(root) if is_archive(root) else root
    if not top.is_dir():
        raise BadInput(f"data.root is {root}, which is neither a folder nor a zip or tar archive.")

    for folder in [top, *subfolders(top).values()]:
        for suffix in (".bin", ""):
            if (folder / f"{edition.train[0]}{suffix}").is_file():
                return _read_official_files(folder, suffix, config)
    for name in (f"{stem}-binary.tar.gz", f"{stem}-python.tar.gz", config.name, stem):
        if (top / name).exists():
            return read(replace(config, root=str(top / name)))
    if not subfolders(top):
        raise BadInput(
            f"data.root is {root}, which holds neither {stem}-binary.tar.gz nor folders of images."
        )
    pictures = images.read_folder(top, config, [32, 32], 3)
    if len(pictures.classes) != edition.classes:
        raise BadInput(
            f"data.root is {root}, which has {len(pictures.classes)} classes, but {config.name} has "
            f"{edition.classes}. For other images, use data=images."
        )
    return pictures


def _read_official_files(folder: Path, suffix: str, config: Published) -> images.Pictures:
    """Return the images and labels of the official batch files in a folder, through a memory-mapped cache."""
    edition = EDITIONS[config.name]
    files = [folder / f"{name}{suffix}" for name in (*edition.train, edition.test)]
    store = cache_home() / "images" / f"{listing_key([str(file) for file in files])}.npy"
    index = store.with_suffix(".npz")
    if not (index.exists() and store.exists()):
        batches = [
            _read_binary_batch(file, edition) if suffix else _read_pickled_batch(file) for file in files
        ]
        pixels = np.concatenate([x for x, _ in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = np.concatenate([y for _, y in batches]).astype(np.int32)
        if labels.max() >= edition.classes:
            raise BadInput(f"{folder} has a label of {labels.max()}, so it is not CIFAR-{edition.classes}.")
        store.parent.mkdir(parents=True, exist_ok=True)
        with replacing(store) as scratch:
            np.save(scratch, np.ascontiguousarray(pixels))
        with replacing(index) as scratch:
            np.savez(scratch, labels=labels, held_out=len(batches[-1][1]), digest=fingerprint(pixels))
    with np.load(index) as stored:
        labels = stored["labels"]
        held_out = int(stored["held_out"])
        digest = str(stored["digest"])
    rows = {
        "train": np.arange(len(labels) - held_out),
        "test": np.arange(len(labels) - held_out, len(labels)),
    }
    column = as_column(np.load(store, mmap_mode="r"))
    parts = images.split_rows(rows, labels, config)
    return images.Pictures(column, labels, _class_names(folder, edition), parts, digest)


def _read_binary_batch(file: Path, edition: CifarEdition) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and labels in one batch file of CIFAR's binary version."""
    record = 3072 + edition.label_bytes
    if not file.is_file() or not file.stat().st_size or file.stat().st_size % record:
        raise BadInput(f"{file} is missing or cut short. Fetch the archive again.")
    records = np.fromfile(file, np.uint8).reshape(-1, record)
    return records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that allows only NumPy arrays.

    A pickle can name any function, but the official ones name only those that rebuild an array.
    """

    def find_class(self, module: str, name: str) -> Any:
        """Return one of the three NumPy objects that rebuild an array, and refuse any other name."""
        allowed = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if module.partition(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _unpickle(file: Path) -> dict[bytes, Any]:
    """Safely load the dict in one of CIFAR's pickled files, or raise BadInput."""
    try:
        with file.open("rb") as content:
            return dict(_ArraysOnly(content, encoding="bytes").load())
    except (OSError, EOFError, ValueError, TypeError, pickle.UnpicklingError) as error:
        raise BadInput(f"{file} is not an official CIFAR file ({error}). Fetch the binary archive.") from None


def _read_pickled_batch(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and labels in one batch file of CIFAR's Python version."""
    batch = _unpickle(file)
    labels = batch.get(b"fine_labels", batch.get(b"labels"))
    if labels is None or np.shape(batch.get(b"data", ())) != (len(labels), 3072):
        raise BadInput(f"{file} is not an official CIFAR file. Fetch the binary archive.")
    return batch[b"data"], np.array(labels)


def _class_names(folder: Path, edition: CifarEdition) -> list[str]:
    """Return the class names from CIFAR's meta files, or else the class numbers as text."""
    names = []
    if (folder / edition.names).exists():
        names = (folder / edition.names).read_text(encoding="utf-8").split()
    for meta in (folder / "batches.meta", folder / "meta"):
        if meta.exists():
            record = _unpickle(meta)
            names = [
                name.decode() for name in record.get(b"fine_label_names", record.get(b"label_names", []))
            ]
    return names if len(names) == edition.classes else [str(label) for label in range(edition.classes)]
