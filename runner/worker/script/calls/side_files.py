"""Files that Keras's own callbacks carry from one process to the next. A restart finds them as the run first did.

Otherwise BackupAndRestore would go on from weights that no check had passed, and a CSVLogger would log twice.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import keras

from macml.runner.records.files import replacing

_BACKUP = ("latest.weights.h5*", "training_metadata.json*", "chief")


class SideFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[Path] = set()

    def put_back(self, callbacks: Iterable[keras.callbacks.Callback]) -> None:
        for callback in callbacks:
            if isinstance(callback, keras.callbacks.BackupAndRestore) and "://" not in str(
                callback.backup_dir
            ):
                folder = Path(callback.backup_dir).absolute()
                self._keep_or_restore(folder, [path for name in _BACKUP for path in folder.glob(name)])
            elif isinstance(callback, keras.callbacks.CSVLogger) and callback.append:
                self._cut_back(Path(callback.filename).absolute())

    def _place_for(self, path: Path) -> Path | None:
        """None if this process has met it already."""
        if path in self._seen:
            return None
        self._seen.add(path)
        self._folder.mkdir(exist_ok=True)
        return self._folder / f"before-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"

    def _keep_or_restore(self, folder: Path, present: list[Path]) -> None:
        if (kept := self._place_for(folder)) is None:
            return
        if kept.exists():
            for path in present:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            if any(kept.iterdir()):
                shutil.copytree(kept, folder, dirs_exist_ok=True)
            return
        scratch = kept.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        for path in present:
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, scratch / path.name)
        scratch.rename(kept)

    def _cut_back(self, file: Path) -> None:
        if (kept := self._place_for(file)) is None:
            return
        size = file.stat().st_size if file.is_file() else 0
        if not kept.exists():
            with replacing(kept) as scratch:
                scratch.write_text(str(size))
        elif size > int(kept.read_text()):
            os.truncate(file, int(kept.read_text()))
