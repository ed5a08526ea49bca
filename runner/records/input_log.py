"""The input log: what one attempt of a script has learned from outside its own code.

Recorded steps may be replayed by a later command only if the files and environment variables that led up to them are
unchanged. So the script's processes log each input as they first meet it, and a checkpoint notes how long the log was.
A later attempt folds both logs into `Inputs`, and `InputComparison` compares them.

A file that the script wrote from scratch before it read it is a product, and not an input: the same code makes it again.
Whatever cannot be shown to be the same counts as changed, which costs time and never a right result.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macml.runner.records import json_lines
from macml.runner.records.project_paths import ProjectPaths

Signature = list[Any] | None
"""A file's size, its time of modification and perhaps a digest of its content. It is None for a missing file."""

MISSING = "missing"
FOLDER = "folder"


def signature_of(path: str, may_digest: Callable[[int], bool] = lambda size: False) -> Signature:
    """Return the signature of the regular file at `path`. `may_digest` decides by its size whether to read it."""
    try:
        status = os.stat(path)  # noqa: PTH116  A script may read a million files, and pathlib is slow.
        if not stat.S_ISREG(status.st_mode):
            return None
        digest = None
        if may_digest(status.st_size):
            digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, digest]


def is_same_file(one: Signature, other: Signature) -> bool:
    """Return whether two signatures show the same content: by digest if both have one, or else by size and time."""
    if one is None or other is None:
        return one is other
    if one[2] and other[2]:
        return one[2] == other[2]
    return one[:2] == other[:2]


def is_other_content(one: Signature, other: Signature) -> bool:
    """Return whether two files certainly differ. A file that was only written again does not count."""
    if one is None or other is None:
        return False
    return one[0] != other[0] or bool(one[2] and other[2] and one[2] != other[2])


def kind_of(path: str) -> str:
    """Return what a test for existence finds at `path`: a folder, a file or nothing."""
    try:
        return FOLDER if stat.S_ISDIR(Path(path).stat().st_mode) else "file"
    except (OSError, ValueError):
        return MISSING


def listing_of(path: str, without: Collection[str] = ()) -> str | None:
    """Return a digest of the names in a folder, without those that editors, Finder and Python leave there."""
    try:
        names = os.listdir(path)  # noqa: PTH208
    except (OSError, ValueError):
        return None
    shown = sorted(
        name for name in names if not name.startswith(".") and name != "__pycache__" and name not in without
    )
    return text_digest("/".join(shown))


def text_digest(text: str | None) -> str | None:
    """Return a short digest of the text, so that no log holds a secret."""
    return None if text is None else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@dataclass
class Inputs:
    """An input log, folded. Files are known by their names in the project, each as the script first met it."""

    files: dict[str, Signature] = field(default_factory=dict)
    """The files that were read, as they were before the script changed them."""
    products: dict[str, Signature] = field(default_factory=dict)
    """The files that were read after the script had written them from scratch."""
    existence: dict[str, str] = field(default_factory=dict)
    listings: dict[str, str | None] = field(default_factory=dict)
    variables: dict[str, None] = field(default_factory=dict)
    """The names of the environment variables that were read."""
    environment: dict[str, str] = field(default_factory=dict)
    """A digest of each variable that the attempt started with."""
    stdin: str | None = None
    made: set[str] = field(default_factory=set)
    """The paths that the script has written from scratch, created or removed."""
    appeared: set[str] = field(default_factory=set)
    """The paths that the script found missing at first, and present later."""
    before: dict[str, Signature] = field(default_factory=dict)
    """The files that the script has changed in place, as they were before."""
    left: dict[str, Signature] = field(default_factory=dict)
    """What the script had written by the start of a fit call."""

    def add(self, lines: Iterable[list[Any]]) -> None:
        """Take in further lines of the log, each of which holds a kind, a name and a value."""
        firsts: dict[str, dict[str, Any]] = {
            "exists": self.existence,
            "listing": self.listings,
            "variable": self.variables,
            "before": self.before,
        }
        for kind, name, value in lines:
            if kind == "read":
                self._add_read(name, value)
            elif kind == "made":
                self.made.add(name)
            elif kind == "appeared":
                self.appeared.add(name)
            elif kind == "left":
                self.left[name] = value
            elif kind == "environment":
                self.environment = value
            elif kind == "stdin":
                self.stdin = value
            elif kind == "variable" or name not in self.made:
                firsts[kind].setdefault(name, value)

    def _add_read(self, name: str, signature: Signature) -> None:
        """Take in the opening of a file for reading."""
        if name in self.before:
            self.files.setdefault(name, self.before[name])
        elif name in self.made:
            self.products.setdefault(name, signature)
        elif signature is None:
            self.existence.setdefault(name, MISSING)
        else:
            self.files.setdefault(name, signature)


def read_inputs(log: Path) -> Inputs:
    """Fold a whole log."""
    inputs = Inputs()
    inputs.add(json_lines.read_lines(log))
    return inputs


class InputComparison:
    """Compares an earlier attempt's log with the present one, call by call.

    A script may make hundreds of calls over the same 100,000 files, so each line is read and each file tested once.
    """

    def __init__(self, recorded_log: Path, present_log: Path, project: ProjectPaths) -> None:
        self._logs = (recorded_log, present_log)
        self._project = project
        self._recorded = Inputs()
        self._present = Inputs()
        self.recorded_up_to = 0
        self._present_up_to = 0
        self._unchanged: set[str] = set()

    def first_difference(self, call_start: int, end: int, source_files: Collection[str]) -> str | None:
        """Say in a few words which input of a checkpoint is no longer the same, or return None if all are.

        The checkpoint's call began at the byte `call_start` of the recorded log, which then grew to `end`. The disk
        stands in for what the present attempt has yet to meet. The `source_files` are judged as code, and not here.
        """
        recorded_log, present_log = self._logs
        if json_lines.size_of(recorded_log) < end:
            return "the record of what it had read is damaged"
        self._recorded.add(json_lines.read_lines(recorded_log, self.recorded_up_to, call_start))
        products = dict(self._recorded.products)  # The call itself makes again what it writes and then reads.
        self._recorded.add(json_lines.read_lines(recorded_log, call_start, end))
        self.recorded_up_to = end
        start = self._present_up_to
        self._present_up_to = json_lines.size_of(present_log)
        self._present.add(json_lines.read_lines(present_log, start, self._present_up_to))
        changed_files = (name for name in self._changed_files(products) if name not in source_files)
        if (name := next(changed_files, None)) is not None:
            return f"{name} has changed"
        return next(self._changed_answers(), None)

    def _changed_files(self, products: dict[str, Signature]) -> Iterator[str]:
        """Yield the names of the files that either attempt has read, and that are not as they were."""
        recorded, present = self._recorded, self._present
        for name, then in recorded.files.items():
            if name in self._unchanged or is_same_file(then, self._signature_now(name, then)):
                self._unchanged.add(name)
            else:
                yield name
        for name, then in products.items():
            left = recorded.left.get(name, then)
            now = None if name in present.made else self._signature_now(name, left)
            if now is not None and not is_same_file(left, now):
                yield name
        for name in present.files.keys() - recorded.files.keys() - products.keys():
            if not is_same_file(recorded.left.get(name), present.files[name]):
                yield name

    def _signature_now(self, name: str, then: Signature) -> Signature:
        """Return a file's signature as the present attempt first met it, or else as it is on the disk."""
        for met in (self._present.files, self._present.before):
            if name in met:
                return met[name]
        return signature_of(
            self._project.path_of(name), lambda size: bool(then and then[2] and then[0] == size)
        )

    def _changed_answers(self) -> Iterator[str]:
        """Yield words for each thing, other than a file's content, that the script would now find otherwise."""
        recorded, present = self._recorded, self._present
        for name, kind in recorded.existence.items():
            now = present.existence.get(name) or kind_of(self._project.path_of(name))
            # A script that fetches what is missing had gone on with that file in place.
            was_made = name in recorded.left or (now == FOLDER and name in recorded.made)
            if now != kind and not (kind == MISSING and was_made):
                yield f"{name} is gone" if now == MISSING else f"{name} exists now"
        for name, listing in recorded.listings.items():
            if listing != present.listings.get(name) and not self._has_only_gained_products(name, listing):
                yield f"the folder {name} holds other files"
        for name in recorded.variables:
            if recorded.environment.get(name) != present.environment.get(name):
                yield f"the environment variable {name} has changed"
        if recorded.stdin != present.stdin:
            yield "the standard input has changed"

    def _has_only_gained_products(self, folder: str, listing: str | None) -> bool:
        """Return whether a folder holds what it did, apart from what the script made there before the call."""
        path = self._project.path_of(folder)
        if folder not in self._present.listings and listing == listing_of(path):
            return True
        made = {
            name.removeprefix(f"{folder}/") for name in self._recorded.left if name in self._recorded.made
        }
        return listing == listing_of(path, without=made)
