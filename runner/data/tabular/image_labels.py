"""Images whose classes are in a table, as Kaggle ships them: one column names the file, and another its class."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from macml.runner.codec.reading import Dialect, Notes, find_column, setting
from macml.runner.codec.text_cells import as_text, labels
from macml.runner.data import tasks
from macml.runner.data.disk.archives import is_archive, unpack
from macml.runner.data.disk.class_folders import Listing
from macml.runner.data.disk.image_files import SUFFIXES, find_files
from macml.runner.data.tabular.labelled_table import classes_of
from macml.runner.data.tabular.table_file import TableFile
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell


def list_labelled(root: Path, table: Path, target: str | None) -> Listing:
    """List the images under `root` that a table names, each with the class that the table gives it."""
    top = unpack(root) if is_archive(root) else root
    files = list(find_files(str(top)))
    by_name = _by_name(files, top)
    frame = TableFile(table, Dialect(), [target] if target else (), Notes(())).read()
    keys = {name: [_normalised_name(cell) for cell in as_text(column)] for name, column in frame.items()}
    named = target and find_column(target, frame.columns, "data.target", str(table))
    # Class numbers may be names of files too, but of few.
    found = {name: len(by_name.keys() & set(cells)) for name, cells in keys.items() if name != named}
    if not any(found.values()):
        raise BadInput(f"No column of {table} names an image in {root}.")
    column = max(found, key=found.__getitem__)

    paths = []
    for row, key in zip(frame.index, keys[column], strict=True):
        matches = by_name.get(key, [])
        # Kaggle's train/ and test/ may both count from 1.
        chosen = [
            path for path in matches if "train" in str(Path(path).parent.relative_to(top)).lower()
        ] or matches
        if len(chosen) != 1:
            problem = (
                f"may be {chosen[0]} or {chosen[1]}. Name its folder as data.root"
                if chosen
                else f"is no image in {root}. Add it, or remove the row"
            )
            raise BadInput(f"{table}, row {row}: {frame[column][row]!r} {problem}.")
        paths.append(chosen[0])
    if (again := pd.Index(paths).duplicated()).any():
        raise BadInput(
            f"{table}, row {frame.index[again.argmax()]}, names {paths[again.argmax()]} again. Give each image one row."
        )
    if unlisted := len(files) - len(paths):
        tell(f"Leaving out the images that {table.name} does not list: {unlisted:,}.")

    answers = frame[[named]] if named else frame.drop(columns=column)
    classes = tasks.encode_target(_classes(answers, table), "classification", list(answers.columns))
    return Listing(paths, classes.values, classes.description["classes"], {"train": np.arange(len(paths))})


def _normalised_name(name: str) -> str:
    """Normalise a file name's Unicode, slashes and case, so that two spellings of it compare equal."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


def _by_name(files: list[str], top: Path) -> dict[str, list[str]]:
    """Index files under each way to name them: with or without the extension, and with any number of their folders."""
    found = defaultdict(list)
    for file in files:
        parts = PurePosixPath(_normalised_name(f"{top.name}/{Path(file).relative_to(top)}")).parts
        for first in range(len(parts)):
            name = "/".join(parts[first:])
            for key in {name, name.rpartition(".")[0] if name.endswith(SUFFIXES) else name}:
                found[key].append(file)
    return found


def _classes(answers: pd.DataFrame, table: Path) -> np.ndarray:
    """Return each row's class name, from one column or from a column for each class with a single 1 in each row."""
    if answers.columns.empty:
        raise BadInput(f"{table} needs a column of classes beside that of the images.")
    cells = np.stack(
        [names[places] for places, names in (labels(column) for _, column in answers.items())], axis=1
    )
    if len(answers.columns) == 1:
        if (gaps := cells[:, 0] == "").any():
            raise BadInput(
                f"{table}, row {answers.index[gaps.argmax()]}, has no class. Fill it in, or remove the row."
            )
        return classes_of(answers.iloc[:, 0])
    if np.isin(cells, ("0", "1")).all() and tasks.is_one_hot(cells == "1"):
        return np.array(answers.columns, object)[(cells == "1").argmax(axis=1)]
    raise BadInput(
        f"Name the column of {table} that holds the class, as in {setting('target', answers.columns[-1])}. "
        f"It has {', '.join(answers.columns)}."
    )
