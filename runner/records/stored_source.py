"""`source/`: the script and its project modules as a run or a sweep first met them.

People go on editing while a run is going. Workers therefore load the user's code from this folder, so a restart and
every trial of a sweep run one version of it. A later command compares the folder with the project to tell a resume from
a rerun. A file is stored once and never changes, until the whole folder is cleared for a new version.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import threading
import warnings
from pathlib import Path

from macml.runner.records import file_names, json_lines, migrations
from macml.runner.records.project_paths import ProjectPaths


class StoredSource:
    """The stored code of one run or sweep. Its methods take and return the absolute paths of the originals."""

    def __init__(self, owner: Path, project: ProjectPaths) -> None:
        self.folder = owner / file_names.SOURCE
        self._index = self.folder / ".index.jsonl"
        self._project = project

    @property
    def exists(self) -> bool:
        """Whether the code is stored at all. Formats 1 to 3 kept no copy."""
        return self._index.exists()

    def read(self, path: str) -> bytes | None:
        """Return the stored version of a file, or None if it has none."""
        try:
            return self._project.copy_in(self.folder, path).read_bytes()
        except OSError:
            return None

    def add(self, path: str, content: bytes) -> None:
        """Store `content` as the version of a file that has none yet."""
        copy = self._project.copy_in(self.folder, path)
        self.folder.mkdir(0o700, exist_ok=True)  # Code may hold secrets.
        copy.parent.mkdir(parents=True, exist_ok=True)
        line = {"format": migrations.SOURCE_INDEX.current, "path": self._project.name_of(path)}
        json_lines.append_lines(self._index, [line])
        scratch = copy.with_name(f".partial-{os.getpid()}-{threading.get_ident()}")
        scratch.touch(0o600)
        scratch.write_bytes(content)
        scratch.replace(copy)

    def contents(self) -> dict[str, bytes]:
        """Return every stored file by the path of its original."""
        lines = migrations.SOURCE_INDEX.upgrade_lines(json_lines.read_lines(self._index))
        paths = [self._project.path_of(line["path"]) for line in lines]
        return {path: content for path in paths if (content := self.read(path)) is not None}

    def replace_all(self, contents: dict[str, bytes] | None) -> None:
        """Forget the stored version, and store these files instead, or none at all. Other files in the folder stay."""
        for path in self.contents():
            copy = self._project.copy_in(self.folder, path)
            copy.unlink(missing_ok=True)
        self._index.unlink(missing_ok=True)
        for folder, _, _ in os.walk(self.folder, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
        if contents is None:
            return
        self.folder.mkdir(0o700, exist_ok=True)
        self._index.touch(0o600)
        for path, content in contents.items():
            self.add(path, content)

    def edited(self) -> list[str]:
        """Return the names of the files whose code in the project is no longer the stored code."""
        names = []
        for path, stored in self.contents().items():
            try:
                present = Path(path).read_bytes()
            except OSError:
                present = None
            if present is None or (present != stored and _code_in(path, present) != _code_in(path, stored)):
                names.append(self._project.name_of(path))
        return names


def is_notebook(path: str | Path) -> bool:
    """Return whether the path names a Jupyter notebook."""
    return Path(path).suffix.lower() == ".ipynb"


def parse_quietly(source: str | bytes, path: str = "<unknown>") -> ast.Module:
    """Parse Python source without the warnings that running it will give anyway."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source, path)


def _code_in(path: str, content: bytes) -> object:
    """Return what matters when a file runs. Comments, layout and a notebook's outputs do not."""
    try:
        if not is_notebook(path):
            return ast.dump(parse_quietly(content))
        cells = [cell for cell in json.loads(content)["cells"] if cell["cell_type"] == "code"]
        return [("".join(cell["source"]), cell.get("metadata", {}).get("tags", [])) for cell in cells]
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError):
        return content
