"""The folder that `macml export` writes: a model and how it reads its input, with no row of the data."""

from __future__ import annotations

import json
import shutil
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from macml.runner.codec.description import Description
from macml.runner.errors import BadInput
from macml.runner.records import file_names, migrations
from macml.runner.records.run_folder import read_versioned


@dataclass(frozen=True)
class ExportRecord:
    """What `export.json` holds."""

    name: str
    metrics: dict[str, float] = field(default_factory=dict)
    verified: bool = False
    versions: dict[str, str] = field(default_factory=dict)


def holds_an_export(folder: Path) -> bool:
    """Return whether `macml export` has written this folder."""
    return (folder / file_names.EXPORT).is_file() and not (folder / file_names.JOB).exists()


def read_export(folder: Path) -> ExportRecord:
    """Read a folder's `export.json`. Raises BadInput."""
    return read_versioned(
        folder / file_names.EXPORT,
        migrations.EXPORT,
        lambda record: ExportRecord(**{key: value for key, value in record.items() if key != "format"}),
    )


def write_export(
    destination: Path, record: ExportRecord, description: Description, note: str, copies: dict[str, Path]
) -> None:
    """Write an export, which appears whole or not at all. `copies` are the files to copy, by their new names."""
    if destination.is_symlink() or (
        destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
    ):
        raise BadInput(f"{destination} exists already. Name a new folder, or an empty one.")
    scratch = destination.with_name(f".partial-{uuid.uuid4().hex}")
    texts = {
        file_names.EXPORT: json.dumps({"format": migrations.EXPORT.current, **asdict(record)}, indent=2),
        file_names.INPUTS: json.dumps(description, indent=2, ensure_ascii=False),
        file_names.EXPORT_NOTE: note,
    }
    try:
        scratch.mkdir(parents=True)
        for name, source in copies.items():
            shutil.copyfile(source, scratch / name)
        for name, text in texts.items():
            (scratch / name).write_text(text + "\n", encoding="utf-8")
        scratch.replace(destination)
    except OSError as error:
        raise BadInput(f"{destination} cannot be written: {error.strerror}. Choose another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
