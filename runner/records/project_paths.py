"""Names a script's files relative to its project, so that what a run has stored still holds after a move."""

from __future__ import annotations

import os
from pathlib import Path

_OUTSIDE = "_outside"


class ProjectPaths:
    """Converts between absolute paths and stored names. A file outside the project keeps its absolute path."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = os.path.realpath(directory)
        self._prefix = self.directory.rstrip("/") + "/"

    def contains(self, path: str) -> bool:
        """Return whether the absolute `path` lies below the project's directory."""
        return path.startswith(self._prefix)

    def name_of(self, path: str) -> str:
        """Return the name under which the absolute `path` is stored and shown."""
        return path.removeprefix(self._prefix)

    def path_of(self, name: str) -> str:
        """Return the absolute path that a stored name stands for now."""
        return name if name.startswith("/") else self._prefix + name

    def copy_in(self, folder: Path, path: str) -> Path:
        """Return the place for a copy of the absolute `path` in a `folder` that mirrors the project."""
        name = self.name_of(path)
        return folder / (_OUTSIDE + name if name.startswith("/") else name)

    def original_of(self, folder: Path, copy: Path) -> str:
        """Return the absolute path that `copy_in` maps to `copy`."""
        first, *rest = copy.relative_to(folder).parts
        if first == _OUTSIDE:
            return str(Path("/", *rest))
        return str(Path(self.directory, first, *rest))
