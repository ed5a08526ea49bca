"""MNIST and Fashion-MNIST, from their four IDX files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macml.configs.data_types import Published
from macml.runner.data import images
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.array_files import read_array
from macml.runner.data.disk.download import fetch
from macml.runner.data.source import Data, Request, fingerprint
from macml.runner.errors import BadInput

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@dataclass(frozen=True)
class MnistEdition:
    """Where the files of MNIST or Fashion-MNIST are found, their checksums, and the class names."""

    url: str
    md5: tuple[str, str, str, str]
    classes: list[str]
    installed: Path | None = None


EDITIONS = {
    "mnist": MnistEdition(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        list("0123456789"),
    ),
    "fashion_mnist": MnistEdition(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        [
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ],
        Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist
    ),
}


def load(config: Published, request: Request) -> Data:
    """Load MNIST or Fashion-MNIST from `data.root`, a system package or a download, and split it into batches."""
    if config.name not in EDITIONS:
        raise BadInput(f"data.name must be mnist or fashion_mnist here, not {config.name}.")
    edition = EDITIONS[config.name]
    if config.root:
        paths = _find_idx_files(Path(config.root))
    elif edition.installed and edition.installed.is_dir() and not config.url:
        paths = _find_idx_files(edition.installed)
    else:
        url = (config.url or edition.url).rstrip("/")
        paths = [
            fetch(f"{url}/{name}.gz", f"md5:{md5}") for name, md5 in zip(FILES, edition.md5, strict=True)
        ]
    x, y, held_x, held_y = (read_array(path)[:] for path in paths)
    pixels_fit = x.ndim == 3 and x.shape[1:] == held_x.shape[1:]
    if (
        not pixels_fit
        or (y.shape, held_y.shape) != ((len(x),), (len(held_x),))
        or max(y.max(), held_y.max()) > 9
    ):
        raise BadInput(
            f"The files in {paths[0].parent} are not ten classes of images and labels. Try data=arrays."
        )
    pixels = np.concatenate([x, held_x])[..., None]
    labels = np.concatenate([y, held_y]).astype(np.int32)
    rows = {"train": np.arange(len(y)), "test": np.arange(len(y), len(labels))}
    parts = images.split_rows(rows, labels, config)
    pictures = images.Pictures(pixels, labels, edition.classes, parts, fingerprint(pixels))
    return images.as_data(config.name, pictures, config, request)


def _find_idx_files(root: Path) -> list[Path]:
    """Return the paths of the four IDX files in a folder or archive, or raise BadInput."""
    folder = unpack(root) if is_archive(root) else root
    paths = []
    for name in FILES:
        # Some copies spell it train-images.idx3-ubyte.
        pattern = name.replace("-idx", "?idx") + "*"
        found = [
            path for depth in ("", "*/") for path in sorted(folder.glob(depth + pattern)) if path.is_file()
        ]
        if not found:
            raise BadInput(
                f"{root} has no {name} or {name}.gz. Name the folder that holds it with data.root."
            )
        paths.append(found[0])
    return paths
