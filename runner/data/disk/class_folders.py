"""Examples laid out as `root/CLASS/file`, or as `root/train/CLASS/file` beside `val` and `test`."""

from __future__ import annotations

import shlex
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macml.configs.spelling import suggestion
from macml.runner.data.disk.archives import is_archive, is_stray, unpack
from macml.runner.data.disk.image_files import find_files
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

PART_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Listing:
    """The files of a data set, with the class number of each."""

    paths: list[str]
    labels: np.ndarray
    classes: list[str]
    rows: dict[str, np.ndarray]
    """The row numbers of `train`, which come first, and of whichever of `validation` and `test` exist."""


def subfolders(folder: Path) -> dict[str, Path]:
    """Return a folder's visible subfolders by their normalised names, in name order."""
    # macOS may spell an accented name in either of two ways.
    found = (path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))
    return dict(sorted((unicodedata.normalize("NFC", path.name), path) for path in found))


def list_classes(root: Path, suffixes: tuple[str, ...], noun: str) -> Listing:
    """List the files in the class folders under `root`, with their classes and their part.

    `noun` names such files in messages.
    """
    top = unpack(root) if is_archive(root) else root
    if not top.is_dir():
        raise BadInput(f"{root} is neither a folder nor a zip or tar archive of {noun}.")
    # An archive often wraps everything in one folder.
    inside = subfolders(top)
    while len(inside) == 1:
        [only] = inside.values()
        below = subfolders(only)
        if not below:
            break
        top = only
        inside = below
    parts = {
        part: path
        for part, names in PART_NAMES.items()
        for name, path in inside.items()
        if name.lower() in names
    }
    if "train" not in parts or not subfolders(parts["train"]):
        parts = {"train": top}

    classes: list[str] = []
    paths: list[str] = []
    labels: list[int] = []
    rows = {}
    for part, folder in parts.items():
        found = {name: list(find_files(str(path), suffixes)) for name, path in subfolders(folder).items()}
        if empty := [name for name, files in found.items() if not files]:
            tell(f"Leaving out the folders of {folder} that hold no {noun}: {', '.join(empty)}.")
        found = {name: files for name, files in found.items() if files}
        if part == "train":
            classes = list(found)
            if len(classes) < 2:
                hint = _labels_table_hint(top) if noun == "images" else ""
                raise BadInput(
                    f"{folder} needs a folder of {noun} for each class, and at least two classes. "
                    f"It has {len(classes)}.{hint}"
                )
        elif not found:
            tell(f"Leaving out {folder}, which has no class folders.")
            continue
        first = len(paths)
        for name, files in found.items():
            if name not in classes:
                raise BadInput(
                    f"{folder / name} is a class with no training {noun}.{suggestion(name, classes, 0)}"
                )
            paths += files
            labels += [classes.index(name)] * len(files)
        rows[part] = np.arange(first, len(paths))
    return Listing(paths, np.array(labels, np.int32), classes, rows)


def _labels_table_hint(top: Path) -> str:
    """Return a sentence that suggests `data.labels`, naming a likely CSV file near the folder if there is one."""
    tables = [
        file
        for folder in (top, top.parent)
        for file in sorted(folder.glob("*.csv"))
        if not is_stray(file.name)
    ]
    likely = [file for file in tables if any(word in file.name.lower() for word in ("label", "train"))]
    path = next(iter(likely or [file for file in tables if file.parent == top]), "FILE")
    return f" If a table holds the classes, set {shlex.quote(f'data.labels={path}')}."
